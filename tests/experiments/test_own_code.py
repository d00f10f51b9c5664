"""`fastdt.train` with the user's environment, callbacks, loss and module."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from fastdt import Policy, TrajectoryBuffer, finetune, learn, train
from fastdt.envs import evaluate
from tests.experiments.modules import Encoder, largest_difference
from tests.training.runs import TINY, logged, random_data, same_weights

pytestmark = pytest.mark.usefixtures("no_curves")

SHORT = {"context": 4, "batch_size": 8, "steps": 6}


class Counting(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-20, 20, (3,))
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def __init__(self, length=3):
        self.length, self.resets, self.closed = length, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.resets = 0, self.resets + 1
        return self.np_random.normal(size=3), {}

    def step(self, action):
        self.steps += 1
        return self.np_random.normal(size=3), 1.0, False, self.steps == self.length, {}

    def close(self):
        self.closed = True


def test_an_environment_is_played_and_left_open():
    env = Counting(length=5)
    result = train(random_data(), "run", env=env, eval_episodes=3, eval_every=12, **TINY)
    assert (result.mean_return, env.resets, env.closed) == (5, 3, False)
    acting = Policy.load("run").checkpoint.acting
    assert (acting.env_id, acting.action_high) == (None, (2,))
    assert "env" not in tomllib.loads(Path("run/config.toml").read_text())
    assert evaluate(Policy.load("run", num_envs=4), env, episodes=2).returns == [5, 5]


def test_a_factory_takes_the_options():
    result = train(random_data(), "run", env=Counting, env_options={"length": 7}, **TINY)
    assert result.mean_return == 7


@pytest.mark.parametrize("env", [Counting, Counting()], ids=["factory", "instance"])
def test_online_methods_take_them_too(env):
    train(random_data(), "start", **TINY)
    rounds = {"env": env, "steps": 4, "episodes_per_round": 4}
    assert finetune("start", random_data(), "tuned", batch_size=8, **rounds).mean_return == 3
    assert learn("ppo", "ppo", width=16, context=4, **rounds).mean_return == 3


@pytest.mark.parametrize("made", [False, True])
def test_its_time_limit_splits_flat_arrays(made):
    def factory():
        return gymnasium.wrappers.TimeLimit(Counting(length=99), 10)

    rng = np.random.default_rng(0)
    arrays = {"observations": rng.normal(size=(40, 3)), "actions": rng.uniform(-1, 1, (40, 1))}
    arrays |= {"rewards": np.ones(40), "terminals": np.zeros(40, bool)}
    train(arrays, "run", env=factory() if made else factory, **TINY)
    assert Policy.load("run").checkpoint.acting.target_return == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": 3}, "env must be an id or"),
        ({"env": Counting(), "env_options": {"length": 1}}, "already made"),
        ({"env": gymnasium.vector.SyncVectorEnv([Counting])}, "vector environment"),
        ({"env": lambda: gymnasium.make("MountainCarContinuous-v0")}, "does not fit lambda"),
        ({"loss": "mse"}, "loss must be a Python function"),
        (
            {"loss": lambda batch: batch.loss.mean(0)},
            r"one of shape \(8, 4\).*gave the shape \(4,\)",
        ),
        ({"loss": lambda batch: batch.loss.mean().item()}, "gave <class 'float'>"),
        ({"loss": lambda batch: batch.loss.detach()}, "no gradient"),
        ({"loss": nn.Linear(1, 1)}, "move the loss's there"),
        ({"loss": lambda x: {float(x.states.sum()): x.loss}}, "the same terms at every call"),
        ({"loss": lambda x: x.loss / x.model.training, "validation": 0.4}, "inf on the held-out"),
        ({"callbacks": ["wandb"]}, "callbacks must be functions"),
        ({"model": Encoder}, "an instance of torch.nn.Module"),
        ({"model": Encoder(), "width": 8}, "no setting 'width'"),
        ({"model": Encoder(), "dropout": 0.3}, "dropout is a setting of fastdt's own model"),
        ({"model": Encoder(), "init": "other"}, "load your module's weights yourself"),
        ({"model": Encoder(n_obs=9)}, r"Encoder failed on .* \[2, 4, 3\]"),
        ({"model": Encoder(n_outputs=5)}, r"of shape \[2, 4, 1\], not \[2, 4, 5\]"),
        ({"model": nn.Identity()}, "no parameter to train"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        train(random_data(), "run", **SHORT | settings)


def test_a_refused_loss_leaves_the_old_run():
    train(random_data(), "run", **TINY)
    before = Path("run/policy.safetensors").read_bytes()
    with pytest.raises(ValueError, match="loss must give"):
        train(random_data(), "run", overwrite=True, loss=lambda _: None, **TINY)
    assert Path("run/policy.safetensors").read_bytes() == before


def test_callbacks_get_each_steps_metrics_once():
    lines = []
    train(
        random_data(),
        "run",
        env=Counting,
        log_every=4,
        eval_every=6,
        callbacks=lines.append,
        **TINY,
    )
    assert [line["step"] for line in lines] == [4, 6, 8, 12]
    for name in ("loss", "mean_return"):
        assert {x["step"]: x[name] for x in lines if name in x} == logged(Path("run"), name)


def test_a_run_that_a_callback_ends_is_saved_and_resumes():
    settings = TINY | {"log_every": 2}
    counts = len  # A callback may return anything. Only True ends the run.
    result = train(random_data(), "run", callbacks=[counts, lambda x: x["step"] == 6], **settings)
    assert (result.steps, result.loss) == (6, logged(Path("run"), "loss")[6])
    assert train(random_data(), "run", resume=True, **settings).steps == 12
    train(random_data(), "whole", **settings)
    assert same_weights(Path("run"), Path("whole"))


def test_a_callback_may_end_fine_tuning_at_the_first_evaluation():
    start = train(random_data(), "start", **TINY).checkpoint
    settings = {"env": Counting, "steps": 2, "episodes_per_round": 1, "batch_size": 8}
    result = finetune(start, random_data(), "run", callbacks=lambda _: True, **settings)
    assert (result.steps, result.mean_return) == (0, 3)
    assert finetune(start, random_data(), "run", resume=True, **settings).steps == 2


def test_an_error_in_a_callback_loses_no_update():
    with pytest.raises(ZeroDivisionError):
        train(random_data(), "run", callbacks=lambda x: 1 / (x["step"] - 8), log_every=4, **TINY)
    lines = []
    train(random_data(), "run", resume=True, callbacks=lines.append)
    assert [line["step"] for line in lines] == [12]


@pytest.mark.parametrize("settings", [{}, {"attention": "sliding"}, {"head": "gaussian"}])
def test_returning_the_given_loss_changes_nothing(settings):
    train(random_data(), "own", loss=lambda batch: batch.loss, **TINY | settings)
    train(random_data(), "stock", **TINY | settings)
    assert same_weights(Path("own"), Path("stock"))


def test_a_loss_decides_what_is_learned_and_its_terms_are_logged():
    def loss(batch):
        return {"pull": (batch.predicted - 0.5).square().mean(-1), "fixed": torch.tensor(2.0)}

    settings = TINY | {"steps": 100, "learning_rate": 1e-2, "log_every": 10, "dropout": 0}
    train(
        random_data(),
        "run",
        loss=loss,
        action_low=0,
        action_high=8,
        behavior_cloning=True,
        **settings,
    )
    assert Policy.load("run").act(np.zeros(3)) == pytest.approx(6, abs=0.2)
    pull, fixed, total = (logged(Path("run"), x)[100] for x in ("loss/pull", "loss/fixed", "loss"))
    assert (fixed, total) == pytest.approx((2, pull + 2))


@pytest.mark.parametrize(
    ("data", "module", "settings"),
    [
        ({}, {}, {}),
        ({}, {}, {"head": "tanh", "env": Counting, "eval_every": 6, "optimizer": "muon"}),
        ({}, {"n_outputs": 2}, {"head": "gaussian", "sample": True}),
        ({}, {}, {"behavior_cloning": True, "micro_batch": 3}),
        ({}, {}, {"context": 1}),
        ({}, {}, {"preset": "gym"}),
        ({"choices": 4}, {"n_actions": 4}, {}),
        ({"obs_shape": (2, 6, 6)}, {"n_obs": 72}, {}),
    ],
)
def test_a_module_acts_as_it_was_trained(data, module, settings):
    model = Encoder(**module)
    before = model.head.weight.clone()
    train(random_data(**data), "run", model=model, **SHORT | settings)
    assert not model.head.weight.equal(before)
    assert largest_difference(model, "run") < 1e-4


def test_a_frozen_part_keeps_its_statistics_and_a_loss_may_take_gradients():
    class Normalized(Encoder):
        def forward(self, returns, states, *others):
            return super().forward(returns, self.norm(states.mT).mT, *others)

    def loss(batch):
        (slope,) = torch.autograd.grad(batch.predicted.sum(), model.head.weight, create_graph=True)
        return batch.loss + 0 * slope.detach().sum()

    model = Normalized()
    model.norm = nn.BatchNorm1d(3).requires_grad_(False)
    train(random_data(), "run", model=model, loss=loss, validation=0.4, **SHORT | {"steps": 2})
    assert not model.norm.running_mean.any()


def test_a_module_learns_in_raw_units():
    rng, data = np.random.default_rng(0), TrajectoryBuffer(2000)
    for observations in rng.normal(500, 100, (100, 20, 3)):
        data.add_episode(observations, 30 + observations[:, :1] / 50, np.ones(20))
    settings = {"steps": 250, "learning_rate": 1e-2, "batch_size": 32, "eval_every": 125}
    train(data, "run", model=Encoder(), **SHORT | settings)
    for value in (400, 600):
        action = Policy.load("run").act([value, 500, 500])
        assert action == pytest.approx(30 + value / 50, abs=0.5)


def test_a_module_resumes_exactly_and_ends_as_the_policy_that_the_folder_loads():
    settings = SHORT | {"steps": 8, "validation": 0.4, "learning_rate": 0.03, "eval_every": 2}

    def worse_each_update(batch):
        return batch.loss if batch.model.training else -batch.loss

    def run(name, model, **more):
        return train(random_data(), name, model=model, loss=worse_each_update, **settings | more)

    whole, resumed = Encoder(), Encoder(seed=1)
    assert run("whole", whole).best_step < 8
    run("parts", Encoder(), callbacks=lambda line: line["step"] == 4)
    run("parts", resumed, resume=True)
    assert same_weights(Path("whole"), Path("parts"))
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))
    assert largest_difference(resumed, "parts") < 1e-4
    assert largest_difference(resumed, "parts/latest.safetensors") > 1e-3


def test_resuming_needs_the_same_code_again():
    code = {"model": Encoder(), "loss": lambda batch: batch.loss, "env": Counting}
    train(random_data(), "run", eval_every=6, **code, **SHORT)
    for name in code:
        with pytest.raises(ValueError, match="pass it again"):
            train(random_data(), "run", resume=True, **code | {name: None})
    other = Encoder()
    other.unused = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="another module: they differ in unused"):
        train(random_data(), "run", resume=True, **code | {"model": other})
    train(random_data(), "stock", **TINY)
    with pytest.raises(ValueError, match="the run has loss = None"):
        train(random_data(), "stock", resume=True, loss=code["loss"])


class ReadsItsAction(Encoder):
    def forward(self, *window):
        return self.head(self.tokens(*window)[:, 2::3])


class ReadsLaterSteps(Encoder):
    def mask(self, length):
        return None


class MixesWindows(Encoder):
    def forward(self, *window):
        outputs = super().forward(*window)
        return outputs + outputs.mean(0)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (ReadsItsAction, "the action that it is to predict"),
        (ReadsLaterSteps, "later steps"),
        (MixesWindows, "the other windows"),
    ],
)
def test_a_module_that_could_cheat_is_refused_before_training(kind, cause):
    with pytest.raises(ValueError, match=f"{kind.__name__}'s output for a step depends on {cause}"):
        train(random_data(), "run", model=kind(), **SHORT)
    assert not Path("run").exists()


def test_two_processes_train_a_module_and_end_early_together():
    Path("script.py").write_text(
        "import fastdt\n"
        "from tests.experiments.modules import Encoder\n"
        "from tests.training.runs import random_data\n"
        "stop = lambda line: 'validation_loss' in line\n"
        f"settings = {SHORT | {'validation': 0.4, 'eval_every': 3}}\n"
        "result = fastdt.train(random_data(), 'run', model=Encoder(), callbacks=stop, **settings)\n"
        "print(result.steps)\n"
    )
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node=2", "script.py"]
    root = str(Path(__file__).parents[2])
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": root})
    assert "".join(output.split()) == "33"
