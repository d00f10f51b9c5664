"""The vector and pixel encoders. Their norms follow the activation, so they fold forwards."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdt._util.plain_data import convert
from fastdt.checkpoint import Weights
from fastdt.interop.config import Config
from fastdt.interop.facts import activation
from fastdt.interop.state_dict import StateDict
from fastdt.spec import ATARI_CONVS, Activation, ConvLayer, DenseLayer, Shape

_BATCH_NORM_EPS = 1e-5
_PARTS = ("_cnn_layers", "_last_layers", "_layers")  # in the order in which they run

Values = NDArray[np.floating]


@dataclass
class _Layer:
    weight: Values
    bias: Values
    activation: Activation = "identity"
    norm: bool = False


@dataclass
class _Encoder:
    layers: list[_Layer] = field(default_factory=list)
    # The last layer's output has yet to be multiplied and shifted by these, channel by channel.
    pending: tuple[Values, Values] | None = None

    def add_layer(self, weight: Values, bias: Values, name: str) -> None:
        if self.pending:
            gain, shift = self.pending
            if weight.shape[1] % len(gain) or len(weight) != len(bias):
                raise ValueError(f"the weight {name}.weight has shape {weight.shape}")
            by_channel = weight.astype(float).reshape(len(bias), len(gain), -1)
            bias = bias + by_channel.sum(2) @ shift
            weight = (by_channel * gain[:, None]).reshape(weight.shape)
        self.layers.append(_Layer(weight, bias))
        self.pending = None

    def flush(self) -> None:
        """Where no layer follows to take the gain and shift, they become one."""
        if self.pending:
            self.layers.append(_Layer(np.diag(self.pending[0]), self.pending[1]))
        self.pending = None

    def add_norm(self, tensors: StateDict, name: str) -> None:
        def vector(part: str) -> Values:
            values = tensors.take(f"{name}.{part}", 1).astype(float)
            if not self.layers or values.shape != self.layers[-1].bias.shape:
                raise ValueError(f"the weight {name}.{part} fits no layer before it")
            return values

        gain, shift = vector("weight"), vector("bias")
        self.flush()
        if f"{name}.running_mean" in tensors:
            gain /= np.sqrt(vector("running_var") + _BATCH_NORM_EPS)
            shift -= gain * vector("running_mean")
        else:
            self.layers[-1].norm = True
        self.pending = gain, shift


def read_encoder(
    tensors: StateDict, observation_shape: Any, params: Config
) -> tuple[Weights, dict[str, Any]]:
    """The encoder's weights, and its fields of the `ModelSpec`."""
    factory = params.section("encoder_factory")
    if factory["type"] not in ("default", "vector", "pixel"):
        raise ValueError(f"fastdt cannot reproduce the encoder {factory['type']!r}")
    settings = factory.section("params")
    shape = convert("observation_shape", observation_shape, Shape)
    usual = last = activation(settings["activation"])
    if settings.get("exclude_last_activation"):
        last = "identity"
    elif settings.get("last_activation"):
        last = activation(settings["last_activation"])

    encoder, newest = _Encoder(), None
    for name in _layer_names(tensors):
        if (n_dims := len(tensors.shape(f"{name}.weight") or ())) == 1:
            encoder.add_norm(tensors, name)
            continue
        weight = tensors.take(f"{name}.weight", 4 if "_cnn_" in name and n_dims > 2 else 2)
        encoder.add_layer(weight, tensors.take(f"{name}.bias", 1), name)
        newest = encoder.layers[-1]
        newest.activation = usual
    if newest is None or newest.weight.ndim != 2:
        raise ValueError("the weights of its encoder's last layer are missing")
    newest.activation = last
    encoder.flush()

    convs = [layer for layer in encoder.layers if layer.weight.ndim == 4]
    *dense, project = encoder.layers[len(convs) :]
    named = {f"convs.{i}": layer for i, layer in enumerate(convs)}
    named |= {f"dense.{i}": layer for i, layer in enumerate(dense)} | {"project": project}
    weights = {
        f"embed_state.{name}.{part}": getattr(layer, part).astype(np.float32)
        for name, layer in named.items()
        for part in ("weight", "bias")
    }
    return weights, {
        "state_shape": shape,
        "convs": _filters(settings, usual) if convs else (),
        "dense": [DenseLayer(len(layer.bias), layer.activation, layer.norm) for layer in dense],
        "state_activation": project.activation,
    }


def _layer_names(tensors: StateDict) -> list[str]:
    """In order. Activations and dropout take a number too, so the numbers have gaps."""
    pattern = re.compile(rf"_encoder\.({'|'.join(_PARTS)})\.(\d+)\.weight")
    found = [match for name in tensors.names() if (match := pattern.fullmatch(name))]
    found.sort(key=lambda match: (_PARTS.index(match[1]), int(match[2])))
    return [match[0].removesuffix(".weight") for match in found]


def _filters(settings: Config, applied: Activation) -> list[ConvLayer]:
    nature = [(conv.channels, conv.kernel, conv.stride) for conv in ATARI_CONVS]
    try:
        filters = settings.get("filters") or nature
        return [ConvLayer(channels, size, stride, applied) for channels, size, stride in filters]
    except (ValueError, TypeError):
        raise ValueError("its encoder's filters must be [channels, kernel, stride]") from None
