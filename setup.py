"""Has CMake build the C++ extensions. Everything else is declared in pyproject.toml."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MODULES = ["_engine", "_buffer"]


def find_tool(name: str) -> str | None:
    """This Python's own comes first, even if its environment is not activated."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        cmake, ninja = find_tool("cmake"), find_tool("ninja")
        if not cmake:
            sys.exit("cmake was not found: pip install cmake")
        folder = Path(self.build_temp, "ninja" if ninja else "make")
        # The cache would outlive $CXX, $CXXFLAGS and the tools of pip's temporary environment.
        # Without it, objects are still compiled again only if their source or command changed.
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else ["-GUnix Makefiles"]
        options = [
            "-DFASTDT_BUILD_PYTHON=ON",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DCMAKE_BUILD_TYPE={'Debug' if self.debug else 'Release'}",
        ]
        self.call(cmake, "-S", Path(__file__).parent, "-B", folder, *generator, *options)
        jobs = self.parallel or os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or os.cpu_count()
        clean = ["--clean-first"] if self.force else []
        self.call(cmake, "--build", folder, f"-j{jobs}", *clean, "--target", *MODULES)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(folder / target.name), str(target))

    def call(self, *command: str | Path) -> None:
        # Ninja prints the compiler's errors on stdout, so even a quiet build must show a failure's.
        output = None if self.verbose else subprocess.PIPE
        result = subprocess.run(command, stdout=output, text=True)
        if result.returncode:
            sys.exit(result.stdout or result.returncode)


setup(
    ext_modules=[Extension(f"fastdt.{name}", sources=[]) for name in MODULES],
    cmdclass={"build_ext": CMakeBuild},
)
