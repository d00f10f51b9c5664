"""The settings that a codebase saves with its weights."""

import argparse
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from fastdt._util.extras import require
from fastdt._util.plain_data import convert

_MAX_BYTES = 2**26
_WORDS = {"": None, "null": None, "~": None, "true": True, "false": False}


class Config(dict[str, Any]):
    """Names the setting that is missing, of the wrong type or at odds with the weights."""

    @classmethod
    def of(cls, source: Any) -> Self:
        """From the fact `config`: the settings, or the path of a JSON or YAML file."""
        if isinstance(source, str | os.PathLike):
            return cls._read(Path(source).expanduser())
        return cls.holding(source, "config")

    @classmethod
    def holding(cls, content: Any, name: str) -> Self:
        """From a mapping or an `argparse.Namespace`. A checkpoint's own entries name no files."""
        if isinstance(content, argparse.Namespace):
            content = vars(content)
        if not isinstance(content, Mapping):
            raise ValueError(f"{name} must map the names of settings to their values")
        return cls(content)

    @classmethod
    def from_json(cls, text: str | bytes, name: str) -> Self:
        try:
            return cls.holding(json.loads(text), name)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{name} is not a JSON object ({error})") from None

    def __missing__(self, key: str) -> Any:
        raise ValueError(f"its configuration lacks {key}")

    def read(self, key: str, kind: Any, default: Any = None) -> Any:
        """The setting as a `kind`, or `default` if it is absent."""
        return convert(key, self[key], kind) if self.get(key) is not None else default

    def section(self, key: str) -> Self:
        return self.holding(self[key], key)

    def check_sizes(self, **sizes: Any) -> None:
        """Another run's configuration would give wrong actions, and no other error."""
        for key, size in sizes.items():
            if self.get(key, size) != size:
                raise ValueError(
                    f"its configuration has {key}={self[key]!r}, but the weights have {size}"
                )

    @classmethod
    def _read(cls, file: Path) -> Self:
        if file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"{file.name} is larger than {_MAX_BYTES >> 20} MiB")
        if file.suffix.lower() not in (".yaml", ".yml"):
            return cls.from_json(file.read_bytes(), file.name)
        require("yaml", extra="torch")
        import yaml

        try:  # This loader gives only text, lists and dicts, and skips tags such as !!python/tuple.
            content = cls.holding(yaml.load(file.read_bytes(), yaml.BaseLoader), file.name)
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(f"{file.name} is not YAML ({error})") from None
        return cls({key: _typed(value) for key, value in content.items()})


class ConfigFile(NamedTuple):
    """What a codebase writes next to its weights. Other programs use the same file names."""

    name: str
    sizes: tuple[str, ...]  # those that it always states, and that must match the weights
    settings: tuple[str, ...]  # those that the importer reads
    model_type: str | None = None  # what transformers writes under that key

    def find(self, folder: Path) -> Config | None:
        """None if the file is absent, or says nothing that could be about the model."""
        if not (file := folder / self.name).is_file():
            return None
        try:
            config = Config.of(file)
        except ValueError as error:
            raise ValueError(f"{error}. If it is not this model's, pass config={{}}") from None
        named = self.model_type and config.get("model_type") == self.model_type
        if named or config.keys() >= set(self.sizes):
            return config
        if stated := [name for name in self.settings if name in config]:
            raise ValueError(
                f"{self.name} beside it sets {', '.join(stated)}, but may be another model's: it "
                f"does not state all of {', '.join(self.sizes)}. Pass the fact "
                f"config={str(file)!r} to use it, or config={{}} to ignore it"
            )
        return None


def _typed(value: Any) -> Any:
    """Numbers and booleans from their text. YAML 1.1's own rules would leave 1e-3 as text."""
    if isinstance(value, list):
        return [_typed(item) for item in value if isinstance(item, str)]
    for kind in (int, float):
        try:
            return kind(value)
        except (ValueError, TypeError):
            pass
    return _WORDS.get(value.lower(), value) if isinstance(value, str) else value
