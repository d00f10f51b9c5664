"""The observation, action and reward scalers, as an `ActingSpec`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdt._util.plain_data import convert
from fastdt.interop.config import Config
from fastdt.spec import ActingSpec, ModelSpec, Shape


def read_scalers(params: Config, spec: ModelSpec) -> tuple[ActingSpec, float, float]:
    """Also the sign and the shift that the return token needs after its division."""
    mean, std = _centre_and_spread(params, "observation_scaler", spec.state_shape)
    offset, scale = _centre_and_spread(params, "action_scaler", (spec.n_actions,))
    gain, shift, low, high = _reward_scaler(params)
    acting = ActingSpec(
        state_mean=mean,
        state_std=std,
        action_offset=offset,
        action_scale=scale,
        return_scale=1 / abs(gain) if gain else 1.0,
        return_low=low,
        return_high=high,
    )
    return acting, float(np.sign(gain)), shift


def _centre_and_spread(params: Config, name: str, shape: Shape) -> tuple[Any, Any]:
    """The model sees (x - centre) / spread."""
    kind, scaler = params.section(name)["type"], params.section(name).section("params")

    def array(key: str) -> NDArray[np.float64]:
        try:
            values = np.asarray(scaler[key], float)
            return (values if values.size == 1 else np.broadcast_to(values, shape)).ravel()
        except (ValueError, TypeError):
            raise ValueError(f"{name} has no {key} that fits the model") from None

    if kind == "none":
        return 0.0, 1.0
    if kind == "pixel":
        return 0.0, 255.0
    if kind == "standard":
        return array("mean"), array("std") + array("eps")
    if kind == "min_max":
        low, high = array("minimum"), array("maximum")
        return (high + low) / 2, (high - low) / 2
    raise ValueError(f"fastdt cannot reproduce the {name} {kind!r}")


def _reward_scaler(params: Config) -> tuple[float, float, float | None, float | None]:
    """The model sees gain * clip(return-to-go, low, high) + shift."""
    kind = params.section("reward_scaler")["type"]
    scaler = params.section("reward_scaler").section("params")

    def number(key: str) -> float:
        return convert(f"reward_scaler's {key}", scaler[key], float)

    gain = scaler.read("multiplier", float, 1.0)
    if kind in ("none", "multiply", "clip"):
        return gain, 0.0, scaler.read("low", float), scaler.read("high", float)
    if kind == "shift":
        after_gain = scaler.read("multiply_first", bool, False)
        return gain, number("shift") * (1 if after_gain else gain), None, None
    if kind == "min_max":
        centre, spread = number("minimum"), number("maximum") - number("minimum")
    elif kind == "standard":
        centre, spread = number("mean"), number("std") + number("eps")
    elif kind == "return":
        centre, spread = 0.0, number("return_max") - number("return_min")
    else:
        raise ValueError(f"fastdt cannot reproduce the reward_scaler {kind!r}")
    if spread == 0:
        raise ValueError(f"its reward_scaler {kind!r} divides by zero")
    return gain / spread, -gain * centre / spread, None, None
