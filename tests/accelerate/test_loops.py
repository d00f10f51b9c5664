"""Every codebase's evaluation loop gets the original's outputs, and gets them from the engine."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from fastdt.interop.accelerate.imported import SETTLING_CALLS
from support import loops, packages
from support.loops import History, Sizes
from support.twins import Twins
from tests.accelerate import lookalikes
from tests.accelerate.examples import assert_same_action_before_and_after

SMALL = Sizes()
ONE_HEAD = Sizes(state=7, actions=2, context=9, width=24, layers=3, heads=1)
ONE_LAYER = SMALL._replace(layers=1)
UNSCALED = {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}

# The model, its sizes and options, the loop and its options.
CASES = {
    "transformers": (packages.transformers, SMALL, {}, loops.transformers, {}),
    "transformers_dict": (
        packages.transformers,
        ONE_HEAD,
        {"action_tanh": False, "activation_function": "gelu_new", "n_inner": 40},
        loops.transformers,
        {"return_dict": True},
    ),
    "transformers_unscaled": (packages.transformers, SMALL, UNSCALED, loops.transformers, {}),
    "transformers_one_layer": (packages.transformers, ONE_LAYER, {}, loops.transformers, {}),
    "kzl_gym": (lookalikes.KzlGym, ONE_HEAD, {}, loops.kzl_gym, {}),
    "kzl_gym_linear": (
        lookalikes.KzlGym,
        SMALL,
        {"action_tanh": False, "activation_function": "relu", "layer_norm_epsilon": 0.01},
        loops.kzl_gym,
        {},
    ),
    "kzl_atari": (lookalikes.KzlAtari, SMALL, {}, loops.kzl_atari, {"last_timestep": 14}),
    "kzl_atari_naive": (lookalikes.KzlAtari, SMALL, {"model_type": "naive"}, loops.kzl_atari, {}),
    "online_dt": (lookalikes.OnlineDt, ONE_HEAD, {}, loops.online_dt, {"n_envs": 3}),
    "online_dt_ordered": (
        lookalikes.OnlineDt,
        SMALL,
        {"stochastic_policy": False, "ordering": 1},
        loops.online_dt,
        {"n_envs": 2},
    ),
    "min_dt": (lookalikes.MinDt, SMALL, {}, loops.min_dt, {}),
    "min_dt_one_head": (lookalikes.MinDt, ONE_HEAD, {}, loops.min_dt, {}),
    "corl": (lookalikes.Corl, SMALL, {"max_action": 2.5}, loops.corl, {}),
    "torchrl": (packages.torchrl, ONE_HEAD, {}, loops.torchrl, {}),
    "torchrl_online": (packages.torchrl, SMALL, {"online": True}, loops.torchrl, {}),
    "torchrl_one_step": (packages.torchrl, SMALL, {"inference_context": 1}, loops.torchrl, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_whole_episodes(name):
    build, sizes, options, loop, loop_options = CASES[name]
    twins = Twins(build, sizes, **options)
    for n_steps in (3 * sizes.context + 2, 3):
        loop(twins, sizes, n_steps, **loop_options)
    assert twins.n_declined == 0


@pytest.mark.parametrize(
    "name", ["transformers", "kzl_gym", "kzl_atari", "online_dt", "min_dt", "corl", "torchrl"]
)
def test_a_sliding_window_is_prepared_between_calls(name):
    build, sizes, options, loop, loop_options = CASES[name]
    twins, computed = Twins(build, sizes, **options), []
    runner = twins.patch.imported.adapter.runner

    def paced(*args, **kwargs):
        runner.engine.prepare()
        before = runner.engine.n_computed
        result = twins(*args, **kwargs)
        computed.append(runner.engine.n_computed - before)
        return result

    loop(paced, sizes, sizes.context + 7, **loop_options)
    # The last action, the return and the state, and the new action's place if that is read.
    most = 4 * loop_options.get("n_envs", 1)
    assert max(computed[-4:]) <= most


def test_kzl_gym_without_a_context_limit():
    twins = Twins(lookalikes.KzlGym, SMALL)
    for model in twins:
        model.max_length = None
    loops.kzl_gym(twins, SMALL, 45)
    assert twins.n_declined == SETTLING_CALLS


def test_corl_with_padding_on_the_right():
    twins, history = Twins(lookalikes.Corl, SMALL), History(SMALL, n_envs=2)
    for _ in range(4):
        history.step(0.5)
    states, actions, returns, timesteps = history.last(5)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    expected, actual = (m(states, actions, returns[..., 0], timesteps, padding) for m in twins)
    torch.testing.assert_close(actual[~padding], expected[~padding])
    assert twins.n_declined == 0


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_torchrl_takes_any_leading_dimensions(leading):
    twins = Twins(lambda: packages.torchrl(SMALL).td_module.module[0].module)
    twins("forward", *(torch.randn(*leading, 25, size) for size in (SMALL.state, SMALL.actions, 1)))
    assert twins.n_declined == 0


def test_the_manuals_examples(tmp_path, monkeypatch):
    from tensordict import TensorDict

    monkeypatch.chdir(tmp_path)
    packages.transformers(SMALL).save_pretrained("hopper-dt")
    states, actions, returns, timesteps = loops.padded_to(6, History(SMALL).last(1))
    window = {
        "states": states,
        "actions": actions,
        "returns_to_go": returns,
        "timesteps": timesteps,
    }
    assert_same_action_before_and_after("transformers", **window, attention_mask=torch.ones(1, 6))
    window = {"observation": states, "action": actions, "return_to_go": returns}
    actor = packages.torchrl(SMALL).td_module
    assert_same_action_before_and_after("TorchRL", actor=actor, tensordict=TensorDict(window, [1]))


def test_d3rlpy(d3rlpy_python):
    cases = Path(__file__).with_name("d3rlpy_cases.py")
    command = [d3rlpy_python, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", cases]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
