"""Writes a policy's whole-window graph as ONNX, for runtimes that fastdt does not serve."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from json import dumps
from pathlib import Path

import torch
from torch import Tensor, nn

from fastdt._util.files import atomic_write
from fastdt.checkpoint import Checkpoint
from fastdt.models import DecisionTransformer
from fastdt.models.choices import Choices
from fastdt.spec import UNBOUNDED, ModelSpec

_OPSET = 18
_CHATTY_LOGGERS = ("torch.onnx", "onnxscript")
_MAX_BYTES = 2**31 - 2**26  # a protobuf message's limit, less room for the graph


class _Window(nn.Module):
    """The model between the environment's units, as `ActingSpec` defines them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.spec, self.acting = checkpoint.spec(ModelSpec), checkpoint.acting
        self.model = DecisionTransformer.from_checkpoint(checkpoint)

    def forward(
        self,
        observations: Tensor,  # [B, T, *state_shape]
        returns_to_go: Tensor,  # [B, T]
        last_actions: Tensor,  # [B, T, n_actions]: the `feedback` of the step before each
        timesteps: Tensor,  # [B, T], negative before the episode began
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The action, its feedback [B, n_actions] and the head's raw outputs [B, n_outputs]."""
        acting, vector = self.acting, torch.tensor
        states = observations.flatten(2)
        if acting.state_low or acting.state_high:
            lowest, highest = acting.state_low or -UNBOUNDED, acting.state_high or UNBOUNDED
            states = states.clamp(vector(lowest), vector(highest))
        states = (states - vector(acting.state_mean)) / vector(acting.state_std)
        if acting.return_low is not None or acting.return_high is not None:
            returns_to_go = returns_to_go.clamp(acting.return_low, acting.return_high)
        returns = returns_to_go / acting.return_scale
        outputs = self.model(
            returns.trunc() if acting.whole_returns else returns,
            states.unflatten(2, self.spec.state_shape),
            last_actions.roll(-1, 1),
            timesteps.clamp(min=0),
            timesteps >= 0,
        )[:, -1]
        space = acting.action_space_for(self.spec)
        if space.all_choices:
            choices = Choices.of(space)
            best = choices.best(outputs)
            return best.reshape(-1, *space.shape), choices.one_hot(best).float(), outputs

        value = outputs[:, : self.spec.n_actions]
        value = value if self.spec.head == "linear" else value.tanh()
        offset, scale = vector(acting.action_offset), vector(acting.action_scale)
        low, high = acting.action_low or -UNBOUNDED, acting.action_high or UNBOUNDED
        action = (offset + scale * value).clamp(vector(low), vector(high))
        feedback = (action - offset) / scale if acting.feed_back_clipped else value
        return action.reshape(-1, *space.shape), feedback, outputs


def export_onnx(checkpoint: Checkpoint, file: Path) -> None:
    """docs/checkpoints.md describes the graph's inputs and outputs."""
    if sum(weight.nbytes for weight in checkpoint.weights.values()) > _MAX_BYTES:
        raise ValueError("the weights do not fit in an ONNX file, which holds 2 GiB")

    spec = checkpoint.spec(ModelSpec)
    if spec.lstm:
        raise ValueError("the ONNX graph reads a window of steps, but an LSTM remembers them all")
    window = (2, spec.history_steps)  # the exporter would take a batch of 1 for a constant
    example = {
        "observations": torch.zeros(*window, *spec.state_shape),
        "returns_to_go": torch.zeros(window),
        "last_actions": torch.zeros(*window, spec.n_actions),
        "timesteps": torch.zeros(window, dtype=torch.int64),
    }
    with _quiet_exporter():
        program = torch.onnx.export(
            _Window(checkpoint).eval().requires_grad_(False),
            kwargs=example,
            output_names=["action", "feedback", "outputs"],
            dynamic_shapes={name: {0: "batch"} for name in example},
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():  # their stack traces name the user's folders
        node.metadata_props.clear()
    acting = asdict(checkpoint.acting)
    left_to_caller = ["target_return", "delayed_rewards", "sample", "observation_keys", "env_id"]
    left_to_caller += ["horizon", "horizon_restarts"] if checkpoint.acting.horizon else []
    program.model.metadata_props["fastdt"] = dumps({key: acting[key] for key in left_to_caller})
    with atomic_write(file) as stream:
        stream.write(program.model_proto.SerializeToString())


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns about its own internals, and about packages that this graph does not use."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _CHATTY_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
