"""d3rlpy's continuous and discrete Decision Transformers, played as its stateful wrapper does."""

from fastdt.interop.codebases.d3rlpy.model import CONFIG_FILE, convert, recognises

__all__ = ["CONFIG_FILE", "convert", "recognises"]
