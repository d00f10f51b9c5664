"""The Decision Transformer's training, for a PyTorch module of the user's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.interop.accelerate.original import own_code
from fastdt.spec import ActingSpec, CompiledSpec, Head, ModelSpec
from fastdt.tracing import compile_forward
from fastdt.training.methods.decision_transformer import Imitation, begin_imitation
from fastdt.training.parts import channels, offline
from fastdt.training.parts.config import GoalConfig, ImitationConfig, ValidationConfig
from fastdt.training.run.learner import Learner, Setup, add_prefix, split_prefix

_LATEST, _BEST = "module.", "best_module."  # These are prefixes in the run's state file.
_TOLERANCE = 1e-5  # of the largest output, or of 1


@dataclass(frozen=True)
class CustomConfig(ImitationConfig, GoalConfig, ValidationConfig):
    model: Any = None
    behavior_cloning: bool | None = None  # The module's returns-to-go are then zeros.
    target_return: float | None = None
    head: Head | None = None  # what fastdt makes of its outputs: by default actions, or logits

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("dropout", "attention", "reward_weight", "span_penalty"):
            if getattr(self, name) != getattr(ImitationConfig, name):
                raise ValueError(f"{name} is a setting of fastdt's own model, not of your module")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ValueError("the module has no parameter to train")


def prepare(
    setup: Setup[CustomConfig], dataset: offline.Dataset, resumed: Checkpoint | None
) -> Learner:
    config = setup.config

    def new_policy(model: ModelSpec, acting: ActingSpec, data: TrajectoryBuffer) -> Checkpoint:
        head = config.head or ("categorical" if model.head == "categorical" else "linear")
        shapes = model.state_shape, model.n_actions, model.context
        spec = CompiledSpec(*shapes, head=head, n_bytes=0, return_token=model.return_token)
        acting = replace(acting, observation_keys=acting.observation_spaces(model))
        if config.behavior_cloning:
            acting = replace(acting, return_low=0, return_high=0)
        return _compiled(config.model, spec, acting)

    start, data, split = begin_imitation(setup, dataset, resumed, new_policy)
    if not resumed:
        start = channels.with_channel_units(start, data, config)
    learner = CustomImitation(start, data, config, setup.device, setup.processes, split)
    setup.cleanup.callback(learner.finish)
    return learner


class CustomImitation(Imitation[CustomConfig]):
    """Trains the module in place. Each checkpoint is a trace of it."""

    _padding = "right"  # A causal module needs no mask for that.
    _best: Mapping[str, Tensor] = {}

    def _build_model(self, start: Checkpoint) -> nn.Module:
        model = self._config.model.to(self._device).train()
        for part in model.modules():  # A frozen backbone keeps its batch statistics too.
            if {parameter.requires_grad for parameter in part.parameters()} == {False}:
                part.eval()
        return model

    def _predict(self, model: nn.Module, seed: int, *batch: Tensor) -> tuple[Tensor, Any]:
        outputs = self._run(model, seed, *batch[:4])
        return _actions_of(outputs), outputs

    def probe(self, step: int) -> float:
        with own_code(self._model, evaluating=True):  # Batch norm must learn nothing from this.
            return super().probe(step)

    def checkpoint(self) -> Checkpoint:
        assert isinstance(self._spec, CompiledSpec)
        return _compiled(self._model, self._spec, self._acting)

    def note_best(self) -> None:
        if self._config.loads_best:
            self._best = self._weights()

    def finish(self) -> None:
        """Leaves the module as the policy that the run's folder loads."""
        if self._best:
            self._model.load_state_dict(self._best)
        self._model.eval().zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        own = add_prefix(self._weights(), _LATEST) | add_prefix(self._best, _BEST)
        return own | super().tensors()

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        latest, others = split_prefix(tensors, _LATEST)
        best, others = split_prefix(others, _BEST)
        stored, own = ({k: x.shape for k, x in each.items()} for each in (latest, self._weights()))
        for name, _ in sorted(stored.items() ^ own.items()):
            raise ValueError(f"the run began with another module: they differ in {name}")
        super().restore(others)
        self._model.load_state_dict(latest)
        self._best = best

    def _weights(self) -> dict[str, Tensor]:
        """Copies, since a file cannot hold tied weights that share their memory."""
        return {name: x.detach().clone() for name, x in self._model.state_dict().items()}


def _actions_of(outputs: Any) -> Any:
    """A module may return more after them, for the user's loss."""
    return outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs


def _compiled(module: nn.Module, spec: CompiledSpec, acting: ActingSpec) -> Checkpoint:
    with own_code(module, evaluating=True):
        _check_sees_no_label(module, spec)
    compiled = compile_forward(module, spec, _actions_of)
    return replace(compiled, acting=acting)


@torch.no_grad()
def _check_sees_no_label(module: nn.Module, spec: CompiledSpec) -> None:
    """A module that could read the action that it predicts would train well, and then fail."""
    name, like = type(module).__name__, next(module.parameters())
    generator, n_steps = torch.Generator().manual_seed(0), spec.context

    def window() -> list[Tensor]:  # Small positive values also suit a module that looks them up.
        shapes = (), spec.state_shape, (spec.n_actions,)
        return [torch.rand(2, n_steps, *shape, generator=generator).to(like) for shape in shapes]

    def run(inputs: list[Tensor]) -> Tensor:
        timesteps = torch.arange(n_steps, device=like.device).repeat(2, 1)
        try:
            outputs = _actions_of(module(*inputs, timesteps))
        except (RuntimeError, TypeError, IndexError) as error:
            shapes = ", ".join(str(list(x.shape)) for x in (*inputs, timesteps))
            raise ValueError(
                f"{name} failed on returns, states, actions and timesteps of the shapes {shapes}: "
                f"{error}"
            ) from error
        if getattr(outputs, "shape", None) != (expected := (2, n_steps, spec.n_outputs)):
            got = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise ValueError(
                f"{name} must give an output for every step, of shape {list(expected)}, not {got}"
            )
        return outputs

    given, other = window(), window()
    outputs, step = run(given), (n_steps - 1) // 2
    changes: dict[str, list[Any]] = {
        "the other windows of its batch": [(1,)] * 3,
        "later steps": [(0, slice(step + 1, None))] * 3,
        "the action that it is to predict": [(1,), (1,), (0, step)],
    }
    for cause, places in changes.items():
        changed = [x.clone() for x in given]
        for array, source, place in zip(changed, other, places, strict=True):
            array[place] = source[place]
        difference = (run(changed) - outputs)[0, : step + 1].abs().max()
        if difference > _TOLERANCE * outputs.abs().max().clamp(min=1):
            raise ValueError(
                f"{name}'s output for a step depends on {cause}, which acting cannot give it"
            )
