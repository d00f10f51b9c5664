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
from fastdt.spec import ActingSpec, CompiledSpec, ModelSpec, PolicySpec, TrajectorySpec

FORMAT_VERSION = 4
FILE_NAME = "policy.safetensors"
_HEADER_KEY = "fastdt"
_KINDS: dict[str, type[PolicySpec]] = {
    "decision": ModelSpec,
    "trajectory": TrajectorySpec,
    "compiled": CompiledSpec,
}

Weights = dict[str, NDArray[np.float32]]


def is_safetensors(file: Path) -> bool:
    with file.open("rb") as stream:  # eight bytes give the length of a JSON header
        return file.suffix == ".safetensors" or stream.read(9)[8:] == b"{"


def _upgrade_version_1(model: dict[str, Any], acting: dict[str, Any]) -> None:
    model["reward_head"] = False
    acting.update(state_low=None, state_high=None, reward_scale=1.0)


def _upgrade_version_2(model: dict[str, Any], acting: dict[str, Any]) -> None:
    """There a Trajectory Transformer had all of a Decision Transformer's fields, and `bins`."""
    if model["bins"]:
        for name in model.keys() - TrajectorySpec.__dataclass_fields__.keys():
            del model[name]
        model["kind"] = "trajectory"
    else:
        del model["bins"]
        model.update(kind="decision", rms_norm=False, gated_mlp=False)


def _upgrade_version_3(model: dict[str, Any], acting: dict[str, Any]) -> None:
    acting.update(observation_names=(), action_names=(), data_low=None, data_high=None)
    acting["action_space"] = None
    if model["kind"] == "decision":
        model["parts"] = ()
    if model["kind"] == "traced":
        model.update(kind="compiled", compiled_attention="window", compiled_history=None)
        model.update(return_token=True, reward_head=False, lstm=False)
        model["n_bytes"] -= 4  # its program ended with a flag that was never set


def read_specs(header: dict[str, Any]) -> tuple[PolicySpec, ActingSpec]:
    """From the header of a checkpoint or of a training run, in any format version so far."""
    if (version := header["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format version {version!r}, and this fastdt reads up to version "
            f"{FORMAT_VERSION}: upgrade fastdt"
        )
    model, acting = {**header["model"]}, {**header["acting"]}
    for upgrade in (_upgrade_version_1, _upgrade_version_2, _upgrade_version_3)[int(version) - 1 :]:
        upgrade(model, acting)

    def read(section: str, fields: dict[str, Any], kind: Any) -> Any:
        for field in dataclasses.fields(kind):  # a default would be a guess
            if field.name not in fields:
                raise ValueError(f"its {section} lacks {field.name}")
        return convert(section, fields, kind)

    kind = _KINDS[model.pop("kind")]
    return read("model", model, kind), read("acting", acting, ActingSpec)


@dataclass(frozen=True)
class Checkpoint:
    """All that acting needs. One that exists has been checked to be consistent."""

    model: PolicySpec
    acting: ActingSpec
    weights: Weights  # named as in the PyTorch model's state_dict

    def __post_init__(self) -> None:
        shapes = self.model.weight_shapes()
        if missing := sorted(shapes.keys() - self.weights.keys()):
            raise ValueError(f"weights are missing: {', '.join(missing[:8])}")
        if extra := sorted(self.weights.keys() - shapes.keys()):
            raise ValueError(f"weights are not part of this model: {', '.join(extra[:8])}")
        for name, weight in self.weights.items():
            if weight.shape != shapes[name] or weight.dtype != self.model.weight_type:
                raise ValueError(
                    f"weight {name} is {weight.dtype} of shape {weight.shape}, "
                    f"but the model needs {self.model.weight_type} of shape {shapes[name]}"
                )
            if not np.isfinite(weight).all():
                raise ValueError(f"weight {name} holds NaN or infinite values")
        # This comes last, since it allocates for an observation size that the weights must confirm.
        self.acting.check_fits(self.model)

    def spec[Spec: PolicySpec](self, kind: type[Spec]) -> Spec:
        """`model`, for code that works on only one kind of model."""
        if not isinstance(self.model, kind):
            raise ValueError(f"this needs a {kind.title}, not a {self.model.title}")
        return self.model

    @property
    def plans(self) -> bool:
        """Whether it is a Trajectory Transformer, which acts by a search."""
        return isinstance(self.model, TrajectorySpec)

    def check_takes_target(self, target_return: object) -> None:
        if target_return is not None and (self.plans or not self.model.return_token):
            raise ValueError("the policy reads no return-to-go, so a target would change nothing")

    def header(self) -> dict[str, Any]:
        """What `read_specs` reads."""
        kind = next(name for name, kind in _KINDS.items() if isinstance(self.model, kind))
        return {
            "format_version": FORMAT_VERSION,
            "model": {"kind": kind, **dataclasses.asdict(self.model)},
            "acting": dataclasses.asdict(self.acting),
        }

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes into the folder `path`, or to `path` itself if it ends in .safetensors."""
        file = Path(path).expanduser()
        if file.suffix != ".safetensors" or file.is_dir():
            file /= FILE_NAME
        # safetensors stores an array's memory as it lies, whatever its strides.
        weights = {name: np.ascontiguousarray(weight) for name, weight in self.weights.items()}
        with atomic_write(file) as stream:
            stream.write(safetensors.numpy.save(weights, {_HEADER_KEY: json.dumps(self.header())}))
        return file

    @classmethod
    def read(cls, file: Path) -> Self | None:
        """The checkpoint in a safetensors file, or None if another program wrote the file."""
        try:
            with safe_open(file, "numpy") as stored:
                text = (stored.metadata() or {}).get(_HEADER_KEY)
                if text is None:
                    return None
                model, acting = read_specs(header := json.loads(text))
                weights = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
            if header["format_version"] == 3 and isinstance(model, CompiledSpec):
                weights["program"] = weights["program"][:-4]
            return cls(model, acting, weights)
        except (SafetensorError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{file} is truncated or damaged ({error})") from None
        except ValueError as error:
            raise ValueError(f"cannot load {file}: {error}") from None
