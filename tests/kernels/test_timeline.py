import pytest

from fastdt_kernels.timeline import INDEX_KINDS, Timeline, position
from tests.kernels.twins import DEVICE, integers


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("padding", [None, "full", "prompt"])
@pytest.mark.parametrize(("per_step", "n_action_tokens"), [(1, 0), (5, 2), (192, 7)])
def test_position(per_step, n_action_tokens, padding, prefix):
    context, window_steps, steps = 3, 5 if padding else 3, [0, 1, 2, 3, 2**24 - 1]
    timeline = Timeline(
        per_step, context, window_steps, bool(padding), False, n_action_tokens, padding == "prompt"
    )
    given = integers([range(len(steps)), [step - prefix for step in steps]])
    results = {kind: position(given, timeline, kind, DEVICE, prefix) for kind in INDEX_KINDS}
    for row, step in enumerate(steps):  # here positions count from the episode's first token
        oldest, full = max(step + 1 - context, 0), step + 1 - window_steps
        first = {None: oldest, "full": full, "prompt": oldest - 2}[padding] * per_step
        new = step * per_step - n_action_tokens
        tokens = (
            range(first, first + timeline.prefix_tokens) if prefix else range(new, new + per_step)
        )
        assert {kind: result[row].tolist() for kind, result in results.items()} == {
            "timestep": [token // per_step for token in tokens],
            "newest_timestep": [step] * len(tokens),
            "slot_from_start": [token - first for token in tokens],
            "slot_from_end": [token - full * per_step for token in tokens],
            "is_known": [token < max(new, oldest * per_step) for token in tokens],
        }
