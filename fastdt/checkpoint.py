"""fastdt's own format: one safetensors file whose header carries the specs as JSON."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fastdt._util.files import atomic_write
from fastdt._util.plain_data import convert
from fastdt.spec import ActingSpec, ModelSpec

FORMAT_VERSION = 2
FILE_NAME = "policy.safetensors"
_HEADER_KEY = "fastdt"
# With these values, a version 1 file acts as it always has.
_ADDED_IN_VERSION_2: dict[str, dict[str, Any]] = {
    "model": {"reward_head": False},
    "acting": {"state_low": None, "state_high": None, "reward_scale": 1.0},
}

Weights = dict[str, NDArray[np.float32]]


def is_safetensors(file: Path) -> bool:
    with file.open("rb") as stream:  # eight bytes give the length of a JSON header
        return file.suffix == ".safetensors" or stream.read(9)[8:] == b"{"


def read_specs(header: dict[str, Any], version: int) -> tuple[ModelSpec, ActingSpec]:
    """From a header that holds them as this version of the checkpoint format does."""
    specs = []
    for section, kind in (("model", ModelSpec), ("acting", ActingSpec)):
        fields = {**(_ADDED_IN_VERSION_2[section] if version == 1 else {}), **header[section]}
        for field in dataclasses.fields(kind):  # a default would be a guess
            if field.name not in fields:
                raise ValueError(f"its {section} lacks {field.name}")
        specs.append(convert(section, fields, kind))
    return specs[0], specs[1]


@dataclass(frozen=True)
class Checkpoint:
    """All that acting needs. One that exists has been checked to be consistent."""

    model: ModelSpec
    acting: ActingSpec
    weights: Weights  # named as in the PyTorch model's state_dict

    def __post_init__(self) -> None:
        self.acting.check_fits(self.model)
        shapes = self.model.weight_shapes()
        if missing := sorted(shapes.keys() - self.weights.keys()):
            raise ValueError(f"weights are missing: {', '.join(missing[:8])}")
        if extra := sorted(self.weights.keys() - shapes.keys()):
            raise ValueError(f"weights are not part of this model: {', '.join(extra[:8])}")
        for name, weight in self.weights.items():
            if weight.shape != shapes[name] or weight.dtype != np.float32:
                raise ValueError(
                    f"weight {name} is {weight.dtype} of shape {weight.shape}, "
                    f"but the model needs float32 of shape {shapes[name]}"
                )
            if not np.isfinite(weight).all():
                raise ValueError(f"weight {name} holds NaN or infinite values")

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes into the folder `path`, or to `path` itself if it ends in .safetensors."""
        file = Path(path).expanduser()
        if file.suffix != ".safetensors" or file.is_dir():
            file /= FILE_NAME
        header = {
            "format_version": FORMAT_VERSION,
            "model": dataclasses.asdict(self.model),
            "acting": dataclasses.asdict(self.acting),
        }
        # safetensors stores an array's memory as it lies, whatever its strides.
        weights = {name: np.ascontiguousarray(weight) for name, weight in self.weights.items()}
        with atomic_write(file) as stream:
            stream.write(safetensors.numpy.save(weights, {_HEADER_KEY: json.dumps(header)}))
        return file

    @classmethod
    def read(cls, file: Path) -> Self | None:
        """The checkpoint in a safetensors file, or None if another program wrote the file."""
        try:
            with safe_open(file, "numpy") as stored:
                text = (stored.metadata() or {}).get(_HEADER_KEY)
                if text is None:
                    return None
                header = json.loads(text)
                if (version := header["format_version"]) not in (1, FORMAT_VERSION):
                    raise ValueError(
                        f"it has format version {version!r}, and this fastdt reads up to version "
                        f"{FORMAT_VERSION}: upgrade fastdt"
                    )
                return cls(
                    *read_specs(header, version),
                    {name: stored.get_tensor(name) for name in stored.keys()},  # noqa: SIM118
                )
        except (SafetensorError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{file} is truncated or damaged ({error})") from None
        except ValueError as error:
            raise ValueError(f"cannot load {file}: {error}") from None
