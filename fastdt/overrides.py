"""What a policy's caller has set, which outlasts a change of checkpoint."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdt.checkpoint import Checkpoint


class Overrides:
    def __init__(self, num_envs: int) -> None:
        self.shared: dict[str, Any] = {}  # fields of the specs that hold for all environments
        self.facts: dict[str, Any] = {}  # those of `load` that also hold for later models
        # Each environment's own, which are NaN and 0 if unset.
        self.targets, self.horizons = np.full(num_envs, np.nan), np.zeros(num_envs, int)

    def applied_to(self, checkpoint: Checkpoint) -> Checkpoint:
        """With the shared fields, where this kind of policy reads them."""
        model, acting, shared = checkpoint.model, checkpoint.acting, dict(self.shared)
        attention = shared.pop("attention", model.attention)
        if acting.horizon is None:
            shared.pop("horizon", None)
        unchanged = attention == model.attention and shared.items() <= vars(acting).items()
        if unchanged or checkpoint.plans:
            return checkpoint
        return Checkpoint(
            dataclasses.replace(model, attention=attention),
            dataclasses.replace(acting, **shared),
            checkpoint.weights,
        )

    def note_reset(
        self, target_return: ArrayLike | None, horizon: ArrayLike | None, env_ids: ArrayLike | None
    ) -> None:
        changes = (
            ("target_return", self.targets, target_return),
            ("horizon", self.horizons, horizon),
        )
        for name, by_env, values in changes:
            if values is None:
                continue
            rows = slice(None) if env_ids is None else _array(env_ids).astype(int)
            by_env[rows] = given = _array(values)
            if given.size and (by_env == given.flat[0]).all():
                self.shared[name] = by_env[0].item()


def _array(given: Any) -> NDArray[Any]:
    """NumPy cannot view every tensor."""
    return np.asarray(given.tolist() if hasattr(given, "detach") else given)
