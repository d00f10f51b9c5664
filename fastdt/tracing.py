"""`fastdt.trace`: a `Policy` from the user's own PyTorch code."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from inspect import getclosurevars
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdt._util.memory import check_fits_in_memory
from fastdt.checkpoint import Checkpoint
from fastdt.compiler.binary import encode
from fastdt.compiler.tracing.recorder import Recorder
from fastdt.compiler.tracing.steps import ShortWindow, compile_steps
from fastdt.compiler.tracing.trace import Ids, Trace, UnsupportedError
from fastdt.compiler.tracing.values import Values
from fastdt.interop.accelerate.original import own_code
from fastdt.policy import Policy
from fastdt.spec import ActingSpec, CompiledSpec, Head

Forward = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_ARGUMENTS = "returns-to-go", "states", "actions", "timesteps"
_TOLERANCE = 1e-4  # of the largest output, or of 1
_MOST_CHECKED_STEPS = 128


def trace(
    forward: Forward,
    *,
    observation_shape: Sequence[int],
    n_actions: int,
    context: int,
    discrete: bool = False,
    **options: Any,
) -> Policy:
    """Compiles your own module or function into a `Policy`, which needs neither it nor PyTorch.

    The policy is first compared with `forward` over a whole episode. See docs/tracing.md.

    Args:
        forward: takes scaled returns-to-go [B, T], normalised states [B, T, *observation_shape],
            actions [B, T, n_actions] and timesteps [B, T], for any T up to `context`. The newest
            action is zeros. It gives actions [B, T, n_actions], or the newest alone [B, n_actions].
        n_actions: an action's dimensions, or its choices if it is `discrete`.
        discrete: `forward` takes one-hot actions, and gives logits.
        options: those of `Policy.load`, and the units: `state_mean`, `state_std`, `return_scale`,
            `action_low` and the like.

    Raises:
        ValueError: `forward` is not causal, or has something that fastdt cannot compile. The
            message names the line.
    """
    if not np.iterable(observation_shape):
        raise TypeError(f"observation_shape must be a tuple, such as ({observation_shape},)")
    head: Head = "categorical" if discrete else "linear"
    spec = CompiledSpec(tuple(observation_shape), n_actions, context, head=head, n_bytes=0)
    return Policy.load(compile_forward(forward, spec), **options)


def compile_forward(
    forward: Forward, spec: CompiledSpec, select: Callable[[Any], Tensor] = lambda result: result
) -> Checkpoint:
    """A checkpoint without units. `select` picks the head's outputs from `forward`'s result."""
    check_fits_in_memory("tracing a window", 64 * spec.context * spec.state_size)
    like = next(forward.parameters(), None) if isinstance(forward, nn.Module) else None
    try:
        with own_code(_modules_of(forward), evaluating=True):
            return _compile(lambda *window: select(forward(*window)), spec, like)
    except UnsupportedError as error:
        name = getattr(forward, "__qualname__", type(forward).__name__)
        raise ValueError(f"cannot trace {name}: {error}") from None


def _modules_of(forward: Forward) -> nn.Module:
    """`forward` itself, or a method's module and those that a function's own code names."""
    found = [forward, getattr(forward, "__self__", None)]
    with suppress(TypeError, ValueError):  # It is no function, or a variable has no value yet.
        variables = getclosurevars(forward)
        found += [*variables.nonlocals.values(), *variables.globals.values()]
    return nn.ModuleList(x for x in found if isinstance(x, nn.Module))


def _compile(forward: Forward, spec: CompiledSpec, like: Tensor | None) -> Checkpoint:
    episode = _Episode(forward, spec, torch.empty(0) if like is None else like)
    full, outputs = _record(forward, episode.window(spec.context))
    per_step = 0  # it stays so if the model pads every window to the same length
    if spec.context > 1:
        shorter = Values(*_record(forward, episode.window(spec.context - 1)))
        per_step = max(Values(full, outputs).n_tokens - shorter.n_tokens, 0)

    errors = []
    for short_window in get_args(ShortWindow):
        program = np.frombuffer(
            encode(compile_steps(full, outputs, per_step, short_window)), np.uint8
        )
        weights: Any = {"program": program}
        checkpoint = Checkpoint(replace(spec, n_bytes=len(program)), ActingSpec(), weights)
        try:
            episode.check(checkpoint)
            return checkpoint
        except UnsupportedError as error:
            errors.append(error)
    raise errors[0]


def _record(forward: Forward, window: list[Tensor]) -> tuple[Trace, Ids]:
    recorder = Recorder()
    arguments = list(map(recorder.argument, window))
    outputs = recorder.ids(recorder.run(lambda: forward(*arguments)))
    return recorder.trace, outputs.reshape(-1, outputs.shape[-1])


class _Episode:
    """Random steps in the model's units, enough to fill the window and to slide it all the way."""

    def __init__(self, forward: Forward, spec: CompiledSpec, like: Tensor) -> None:
        self._forward, self._spec, rng = forward, spec, np.random.default_rng(0)
        self._length = length = 2 * spec.context + 2
        self._like = like  # has the device and the type
        shapes = (), spec.state_shape, (spec.n_actions,)
        self._steps = [rng.standard_normal((length, *shape), np.float32) for shape in shapes]
        if spec.head == "categorical":
            self._steps[2] = np.eye(spec.n_actions, dtype=np.float32)[self._steps[2].argmax(1)]
        try:
            self._expected(spec.context)
        except IndexError:  # it may look its returns or states up in a table
            self._steps[:2] = [np.abs(x) % 2 for x in self._steps[:2]]

    def window(self, end: int) -> list[Tensor]:
        """`forward`'s arguments, once this many steps have begun."""
        first = max(end - self._spec.context, 0)
        arrays = [x[first:end].copy() for x in self._steps] + [np.arange(first, end)]
        arrays[2][-1] = 0
        *floats, timesteps = (torch.from_numpy(x)[None].to(self._like.device) for x in arrays)
        return [*(x.to(self._like.dtype) for x in floats), timesteps]

    def check(self, checkpoint: Checkpoint) -> None:
        # A linear head shows the outputs as they are. A Gaussian one shows its means.
        is_gaussian = self._spec.head == "gaussian"
        shown = replace(checkpoint.model, head="gaussian" if is_gaussian else "linear")
        policy = Policy(replace(checkpoint, model=shown), background=False)
        returns, states, actions = self._steps
        rewards = -np.diff(returns.astype(float), prepend=0)
        policy.reset(returns[0])
        every = -(-self._length // _MOST_CHECKED_STEPS)
        for step in range(self._length):
            try:
                expected = self._expected(step + 1) if step % every == 0 else None
            except IndexError:
                if step < self._spec.context:
                    raise
                return  # its table of timesteps ends here
            actual = policy.act(states[step], rewards[step], executed=actions[step - 1])
            if expected is not None:
                if is_gaussian:
                    actual, expected = policy.distribution().mean, np.split(expected, 2)[0]
                error = np.abs(actual - expected).max()
                if not error <= _TOLERANCE * max(1.0, float(np.abs(expected).max())):
                    raise UnsupportedError(
                        f"at step {step} of an episode, it differs from its trace by {error:.2g}. "
                        "It keeps state between calls, or treats windows of "
                        "different lengths differently"
                    )

    @torch.no_grad()
    def _expected(self, end: int) -> NDArray[np.float32]:
        window, size = self.window(end), self._spec.n_outputs
        try:
            outputs = self._forward(*window)
        except Exception as error:
            given = ", ".join(
                f"{name} {list(x.shape)}" for name, x in zip(_ARGUMENTS, window, strict=True)
            )
            error.add_note(
                f"fastdt called it with {given}, in this order, as {window[0].dtype} on "
                f"{window[0].device} with int64 timesteps. If your model takes others, wrap it in "
                "a function: see docs/tracing.md"
            )
            raise
        shapes = (*window[0].shape, size), (1, size), (size,)
        if not isinstance(outputs, Tensor) or outputs.shape not in shapes:
            got = (
                f"the shape {tuple(outputs.shape)}"
                if isinstance(outputs, Tensor)
                else f"a {type(outputs).__name__}"
            )
            raise UnsupportedError(
                f"it must give a tensor of shape {shapes[0]} or {shapes[1]}, and gave {got}"
            )
        return outputs.reshape(-1, size)[-1].float().cpu().numpy()
