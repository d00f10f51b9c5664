"""The manual's examples for the codebases that cannot be installed, on their lookalikes."""

import re
from types import SimpleNamespace

import pytest
import torch

from support import loops
from support.twins import assert_same, built
from tests.accelerate import lookalikes
from tests.accelerate.examples import PAGE

SIZES = loops.Sizes()
CODEBASES = {
    "kzl/decision-transformer, gym": (lookalikes.KzlGym, loops.kzl_gym),
    "kzl/decision-transformer, Atari": (lookalikes.KzlAtari, loops.kzl_atari),
    "online-dt": (lookalikes.OnlineDt, loops.online_dt),
    "min-decision-transformer": (lookalikes.MinDt, loops.min_dt),
    "CORL": (lookalikes.Corl, loops.corl),
}
# What the user's script has at hand. The stand-ins below read none of it.
UNREAD = "env state_dim act_dim context_len state_mean state_std states actions rtgs timesteps"


def stand_ins(play):
    """Each codebase's evaluation function, with the arguments that it takes and what it returns."""

    def evaluate_episode_rtg(
        env, state_dim, act_dim, model, *, target_return, state_mean, state_std, device
    ):
        return play(model), 0

    @torch.no_grad()
    def vec_evaluate_episode_rtg(
        vec_env, state_dim, act_dim, model, target_return, *, state_mean, state_std, device
    ):
        return play(model), 0, []

    @torch.no_grad()
    def sample(model, x, steps, *, sample, actions, rtgs, timesteps):
        return play(model)

    @torch.no_grad()
    def evaluate_on_env(
        model, device, context_len, env, rtg_target, rtg_scale, *, state_mean, state_std
    ):
        return play(model)

    @torch.no_grad()
    def eval_rollout(model, env, target_return, device):
        return play(model), 0

    return locals()


@pytest.mark.filterwarnings("error")  # `accelerate` warns if gradients keep the engine from running
@pytest.mark.parametrize("heading", CODEBASES)
def test_the_example_gives_the_originals_outputs_from_the_engine(heading):
    build, loop = CODEBASES[heading]
    plain, answered = built(build, SIZES), []

    def play(model):
        def call(method, *args, padded=0.0, **kwargs):
            outputs = getattr(model, method)(*args, **kwargs)
            assert_same(outputs, getattr(plain, method)(*args, **kwargs), padded)
            answered.append(model.forward.patch.imported.adapter.runner.engine.n_computed)
            return outputs

        loop(call, SIZES, SIZES.context + 2)

    example = re.search(rf"### {heading}\n\n```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)[1]
    names = dict.fromkeys(UNREAD.split()) | stand_ins(play) | {"envs": SimpleNamespace(num_envs=1)}
    exec(example, names | {"model": built(build, SIZES), "torch": torch})
    assert len(set(answered)) == SIZES.context + 2
