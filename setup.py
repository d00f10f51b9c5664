"""Builds the C++ extensions. Everything else is declared in pyproject.toml."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup


def extension(name: str, *folders: str) -> Pybind11Extension:
    """`fastdt._<name>`: csrc/bindings/<name>.cpp over the Python-free code in `folders`."""

    def files(pattern: str, *places: str) -> list[str]:
        return sorted(str(path) for place in places for path in Path("csrc", place).glob(pattern))

    return Pybind11Extension(
        f"fastdt._{name}",
        sources=[f"csrc/bindings/{name}.cpp", *files("*.cpp", *folders)],
        depends=files("*.h", "bindings", *folders),
        include_dirs=["csrc"],
        cxx_std=20,
        # No -march: csrc/simd names its instruction sets itself and picks one at run time.
        extra_compile_args=["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv", "-Wall"],
    )


ParallelCompile().install()
setup(
    ext_modules=[
        extension("engine", "engine", "program", "simd", "threads"),
        extension("buffer", "buffer"),
    ],
    options={"build_ext": {"parallel": 2}},  # or a core idles while one's bindings compile
)
