"""Packages that only some features need. pyproject.toml defines the extras."""

from importlib.util import find_spec


def is_installed(module: str) -> bool:
    return find_spec(module) is not None


def require(*modules: str, extra: str) -> None:
    """Raises one line that ends with the install command, unless every module is there."""
    for module in modules:
        if not is_installed(module):
            raise ModuleNotFoundError(
                f"{module} is not installed: pip install 'fastdt[{extra}]'", name=module
            )
