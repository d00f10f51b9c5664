"""A buffer's raw windows in the units that the policy will act in."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdt.data import Windows
from fastdt.models.choices import Choices
from fastdt.spec import UNBOUNDED, ActingSpec, PolicySpec


class Batch(NamedTuple):
    """The model's arguments. A step's action is also its label."""

    returns: Tensor  # [B, T]
    states: Tensor  # [B, T, *state_shape]
    actions: Tensor  # [B, T, n_actions], one-hot if discrete
    timesteps: Tensor  # [B, T]
    mask: Tensor  # [B, T]


class ToModelUnits:
    """What `Policy.act` does to a step, for whole windows and on the training device."""

    def __init__(self, model: PolicySpec, acting: ActingSpec, device: torch.device) -> None:
        self._model, self._acting, self._device = model, acting, device
        self.choices = Choices.of(acting.action_space_for(model))  # empty if actions are continuous

        def per_value(values: tuple[float, ...], shape: tuple[int, ...]) -> Tensor:
            return torch.tensor(values, device=device).view(shape if len(values) > 1 else ())

        self._mean = per_value(acting.state_mean, model.state_shape)
        self._std = per_value(acting.state_std, model.state_shape)
        self._state_bounds = [
            per_value(bound, model.state_shape) if bound else None
            for bound in (acting.state_low, acting.state_high)
        ]
        self._offset, self._scale, self._low, self._high = (
            per_value(values, (model.n_actions,))
            for values in (
                acting.action_offset,
                acting.action_scale,
                acting.action_low or (-UNBOUNDED,),
                acting.action_high or (UNBOUNDED,),
            )
        )

    def __call__(self, windows: Windows) -> Batch:
        acting = self._acting
        names = "observations", "actions", "returns_to_go", "timesteps", "mask", "horizons"
        observations, actions, returns, timesteps, mask, horizons = (
            torch.as_tensor(getattr(windows, name)).to(self._device, non_blocking=True)
            for name in names
        )
        if acting.return_low is not None or acting.return_high is not None:
            returns = returns.clamp(acting.return_low, acting.return_high)
        returns = returns / acting.return_scale
        if acting.whole_returns:
            returns = returns.trunc()
        states = self.states(observations, horizons)
        return Batch(returns, states, self.actions(actions, mask.shape), timesteps, mask)

    def states(self, observations: Tensor, horizons: Tensor) -> Tensor:
        """`horizons` has the leading axes of `observations`, which are in the buffer's shape."""
        states = observations
        if len(self._model.state_shape) == 3:
            # Convolutions want channels last, which is cheapest while a pixel is still a byte.
            states = torch.stack(states.unbind(2), -1).movedim(-1, 2)
        else:
            states = states.reshape(*horizons.shape, -1)
        states = states.to(torch.float32, copy=True)
        if self._acting.horizon:
            states = torch.cat([states, horizons[..., None]], -1)
        if self._acting.state_low or self._acting.state_high:
            states.clamp_(*self._state_bounds)
        if any(self._acting.state_mean):
            states -= self._mean
        return states.div_(self._std)

    def actions(self, actions: Tensor, leading: torch.Size) -> Tensor:
        """[*leading, ...] -> [*leading, n_actions]"""
        actions = actions.reshape(*leading, -1)
        if self._model.head == "categorical":
            return self.choices.one_hot(actions).float()
        # Datasets may hold actions as they were before the environment clipped them.
        return (actions.float().clamp(self._low, self._high) - self._offset) / self._scale
