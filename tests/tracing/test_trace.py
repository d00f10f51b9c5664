"""`fastdt.trace` gives a whole Policy, or refuses with the cause."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import fastdt as library
from fastdt import Policy
from fastdt.compiler import compile_policy
from fastdt.compiler.costs import stage_costs
from fastdt.models import DecisionTransformer
from tests.episodes import VARIANTS, assert_close, play, random_checkpoint, random_episode
from tests.tracing.models import N_ACTIONS
from tests.tracing.models import play as play_windows
from tests.tracing.test_accelerate import CONTEXT, SHAPE, Small, branch, calls, count_calls

SIZES = {"observation_shape": SHAPE, "n_actions": N_ACTIONS, "context": CONTEXT}
UNITS = {"state_mean": 0.5, "state_std": 2, "return_scale": 10, "target_return": 30}


def traced_copy(checkpoint, **options):
    spec, acting = checkpoint.model, checkpoint.acting
    return library.trace(
        DecisionTransformer.from_checkpoint(checkpoint),
        observation_shape=spec.state_shape,
        n_actions=spec.n_actions,
        context=spec.context,
        **{name: getattr(acting, name) for name in UNITS} | options,
    )


@pytest.mark.parametrize(
    "variant",
    [
        "small",
        "one_step",
        "min_dt",
        "llama",
        "small_image",
        "d3rlpy_discrete",
    ],
)
def test_a_traced_copy_of_a_model_acts_as_its_checkpoint(variant):
    spec = VARIANTS[variant]
    discrete = spec.head == "categorical"
    checkpoint = random_checkpoint(spec if discrete else replace(spec, head="linear"))
    episode = random_episode(spec)
    assert_close(
        play(traced_copy(checkpoint, discrete=discrete), episode), play(Policy(checkpoint), episode)
    )


def test_the_papers_model_gets_a_program_that_is_no_larger():
    imported = random_checkpoint(replace(VARIANTS["gym"], head="linear"))
    ours, theirs = (
        {
            name: cost.multiply_adds
            for name, cost in stage_costs(compile_policy(x.model, x.weights)).items()
        }
        for x in (traced_copy(imported).checkpoint, imported)
    )
    assert ours == theirs


@torch.no_grad()
def test_a_function_that_pads_with_zeros_and_attends_to_them():
    def forward(*window):
        n_missing = CONTEXT - window[0].shape[1]
        padded = (functional.pad(x.movedim(1, -1), (n_missing, 0)).movedim(-1, 1) for x in window)
        return model(*padded)[:, -1]

    model, episode = Small(), list(calls())
    actions = play_windows(library.trace(forward, **SIZES), episode)
    assert_close(actions, [forward(*window)[0] for window in episode])


def test_batches_precisions_and_the_reference():
    model, rng = Small(), np.random.default_rng(0)
    one = library.trace(model, **SIZES, **UNITS)
    many = library.trace(model, **SIZES, **UNITS, num_envs=3, threads=2, action_high=0.1)
    others = [
        Policy(one.checkpoint, precision="bfloat16"),
        Policy(one.checkpoint, device="reference"),
    ]
    for obs in rng.normal(size=(70, 3, *SHAPE)):  # past the end of its table of timesteps
        executed = obs[:, :N_ACTIONS]
        action = one.act(obs[1], 1.0, executed=executed[1])
        assert_close(many.act(obs, 1.0, executed=executed)[1], action.clip(max=0.1))
        for other, tolerance in zip(others, (0.2, 1e-4), strict=True):
            assert_close(other.act(obs[1], 1.0, executed=executed[1]), action, tolerance)


def test_a_saved_policy_loads_without_pytorch(tmp_path):
    policy = library.trace(Small(), **SIZES, **UNITS)
    script = "import sys; sys.modules['torch'] = None; import fastdt\n"
    script += f"print(fastdt.Policy.load({str(policy.save(tmp_path))!r}).act([1] * 5).tolist())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert_close(json.loads(printed), policy.act([1] * 5), 1e-6)


def test_a_refresh_takes_another_traced_model():
    policy, other = (
        library.trace(Small(change), **SIZES, **UNITS)
        for change in (lambda _, x: x.sin(), lambda _, x: x.cos())
    )
    assert policy.checkpoint.model == other.checkpoint.model
    policy.refresh(other.checkpoint)
    assert_close(policy.act(np.ones(5)), other.act(np.ones(5)), 1e-6)


def test_the_commands_take_it(fastdt, tmp_path):
    def forward(returns, states, actions, timesteps):
        states, actions = functional.pad(states, (0, 2)), functional.pad(actions, (0, 2))
        return model(returns, states, actions, timesteps)[..., :1]

    model, sizes = Small(), SIZES | {"observation_shape": (3,), "n_actions": 1}
    library.trace(forward, **sizes, **UNITS, env_id="Pendulum-v1").save(tmp_path)
    assert "Attend" in fastdt("inspect", tmp_path)
    assert json.loads(fastdt("bench", tmp_path, "--steps=3", "--json"))["largest_difference"] < 1e-4
    assert "its program in NumPy" in fastdt("check", tmp_path, "--max-steps=9", "--timed-steps=2")
    assert json.loads(fastdt("eval", tmp_path, "--episodes=1", "--json"))["mean_return"] < 0
    assert "compiled model" in fastdt("convert", tmp_path, tmp_path / "a.onnx", "--to=onnx")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"change": lambda _, x: x + x.roll(-3, 1)}, "not causal"),
        ({"change": lambda _, x: x + x[:, 2::3].repeat_interleave(3, 1)}, "not causal"),
        (
            {
                "change": lambda _, x: functional.scaled_dot_product_attention(x, x, x),
                "finish": lambda _, x: x[:, -1],
            },
            "not causal",
        ),
        ({"change": branch}, r"branches on the values of its inputs \(.*x\[0, -1, 0\] > 0"),
        ({"change": count_calls}, "keeps state between calls"),
        ({"change": lambda _, x: x * x.shape[1]}, "windows of different lengths"),
        ({"change": lambda _, x: functional.dropout(x)}, "random numbers"),
        ({"finish": lambda _, x: (x, x)}, "must give a tensor of shape .* and gave a tuple"),
    ],
)
def test_refusals_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=f"cannot trace Small: .*{cause}"):
        library.trace(Small(**options), **SIZES)


@pytest.mark.parametrize("n_read", [1, 2])
@torch.no_grad()
def test_a_model_that_reads_fewer_steps_is_told_its_context(n_read):
    model, episode = Small(), list(calls())

    def forward(*window):
        return model(*(x[:, -n_read:] for x in window))[:, -1]

    with pytest.raises(ValueError, match=f"pass context={n_read}$"):
        library.trace(forward, **SIZES)
    actions = play_windows(library.trace(forward, **SIZES | {"context": n_read}), episode)
    assert_close(actions, [forward(*window)[0] for window in episode])


def test_a_module_is_traced_in_evaluation_mode_and_keeps_its_own():
    model = Small(torch.nn.Identity()).train()
    model.change, model.norm = None, torch.nn.Sequential(model.norm, torch.nn.Dropout()).train()
    library.trace(model, **SIZES)
    assert model.training and model.norm[1].training


class WithDropout(Small):
    def __init__(self):
        super().__init__(lambda self, x: functional.dropout(x, training=self.training))

    def get_action(self, *window):
        return self(*window)[0, -1]


@pytest.mark.parametrize("wrapped", [lambda m: m.get_action, lambda m: lambda *x: m(*x)])
@torch.no_grad()
def test_so_is_a_module_behind_a_method_or_a_function(wrapped):
    model, episode = WithDropout().train(), list(calls())
    actions = play_windows(library.trace(wrapped(model), **SIZES), episode)
    assert model.training
    assert_close(actions, [model.eval().get_action(*window) for window in episode])


def test_a_function_of_an_accelerated_model_is_compared_with_the_original():
    model = library.accelerate(Small(), precision="int8")
    policy = library.trace(lambda *window: model(*window), **SIZES, **UNITS)
    assert_close(policy.act(np.ones(5)), library.trace(Small(), **SIZES, **UNITS).act(np.ones(5)))


def test_action_limits_outlast_a_swap():
    policy = library.trace(Small(), **SIZES, **UNITS, action_low=-1e-3, action_high=1e-3)
    policy.swap(library.trace(Small(), **SIZES, **UNITS).checkpoint)
    assert_close(np.abs(policy.act(np.ones(5))), 1e-3)


def test_a_model_with_other_arguments_is_told_what_it_was_given():
    model = Small()
    with pytest.raises(RuntimeError, match=r"called it with returns-to-go \[1, 4\], states"):
        library.trace(lambda timesteps, s, a, returns: model(returns, s, a, timesteps), **SIZES)
    with pytest.raises(TypeError, match=r"must be a tuple, such as \(5,\)"):
        library.trace(model, **SIZES | {"observation_shape": 5})


@pytest.mark.parametrize("facts", [{"context": 9}, {"attention": "sliding"}, {"n_heads": 2}])
def test_its_architecture_cannot_be_changed_on_loading(tmp_path, facts):
    with pytest.raises(ValueError, match="compiled"):
        Policy.load(library.trace(Small(), **SIZES).save(tmp_path), **facts)
