"""`fastdt.compare`, and its intervals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastdt import Policy, compare, finetune, train
from fastdt.envs import evaluate
from fastdt.experiments.intervals import estimate
from tests.training.runs import TINY, random_data

PENDULUM = {"env": "Pendulum-v1", "env_options": {"max_episode_steps": 5}, "eval_episodes": 0}


def test_the_interquartile_mean_ignores_the_outer_runs():
    assert estimate([[-1000], [1], [2], [3], [6], [0], [7], [1e6]]).iqm == 3
    assert estimate([[1, 3], [4, 4], [9, 9]]).iqm == 5


def test_one_runs_interval_is_that_of_its_episodes():
    returns = np.random.default_rng(0).normal(0, 10, (1, 400))
    _, low, high = estimate(returns)
    assert (high - low) / 2 == pytest.approx(1.96 * returns.std() / 20, rel=0.05)


@pytest.mark.parametrize(("n_runs", "least", "most"), [(3, 0.68, 0.88), (10, 0.88, 0.98)])
def test_how_often_an_interval_holds_the_truth(n_runs, least, most):
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(300, n_runs, 1)) + rng.normal(size=(300, n_runs, 10))
    covered = np.mean([low < 0 < high for _, low, high in map(estimate, tables)])
    assert least < covered < most


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, seed, context, data in [
        *((name, seed, 4, 0) for seed, name in enumerate("abc")),
        *((f"short-{seed}", seed, 1, 0) for seed in range(2)),
        *((f"other-{seed}", seed, 1, 1) for seed in range(2)),
        *((f"more_s{seed}_v2", seed, 1, 2) for seed in (2, 3)),
    ]:
        settings = TINY | PENDULUM | {"steps": 2, "seed": seed, "context": context}
        train(random_data(seed=data), folder / name, **settings)
    return folder


def grouped(runs, *names):
    groups = compare([runs / name for name in names], episodes=2).groups
    return {Path(x.name).name: [Path(run).name for run in x.runs] for x in groups}


def test_runs_are_grouped_by_all_but_their_seed(runs):
    assert grouped(runs, *"abc") == {"all": [*"abc"]}
    assert grouped(runs, "a", "short-0", "b") == {"context=4": ["a", "b"], "context=1": ["short-0"]}
    assert grouped(runs, "short-0", "other-0", "short-1", "other-1") == {
        "short-*": ["short-0", "short-1"],
        "other-*": ["other-0", "other-1"],
    }
    assert grouped(runs, "short-0", "short-1", "more_s2_v2", "more_s3_v2").keys() == {
        "short-*",
        "more_s*_v2",
    }
    assert len(grouped(runs, "short-0", "other-1", "more_s2_v2")) == 1  # each with its own data
    named = compare({"mine": [runs / "a", runs / "short-0"], "theirs": runs / "b"}, episodes=2)
    assert [(x.name, len(x.runs)) for x in named.groups] == [("mine", 2), ("theirs", 1)]


@pytest.mark.usefixtures("no_curves")
def test_runs_that_began_from_different_policies_are_kept_apart(runs):
    def members(*names):
        return list(grouped(Path(), *names).values())

    inits = {"first": "a", "second": "a", "third": "b", "new": None, "own-4": "a", "own-5": "b"}
    for seed, (name, init) in enumerate(inits.items()):
        settings = TINY | PENDULUM | {"steps": 1, "seed": seed}
        train(random_data(), name, init=init and runs / init, **settings)
    train(random_data(), "second", resume=True)
    assert members("first", "second", "third", "new") == [["first", "second"], ["third"], ["new"]]
    assert members("own-4", "own-5", "new") == [["own-4", "own-5"], ["new"]]

    online = PENDULUM | {"steps": 1, "eval_episodes": 1, "episodes_per_round": 1, "batch_size": 8}
    for seed, name in enumerate("ab"):
        finetune(runs / name, random_data(), name, seed=seed, **online)
    assert members("a", "b") == [["a"], ["b"]]


def test_the_command_gives_each_runs_own_return(fastdt, runs):
    folders = [runs / name for name in "abc"]
    (group,) = json.loads(fastdt("eval", *folders, "--seed", 3, "--json"))["groups"]
    alone = [evaluate(Policy.load(x, num_envs=10), seed=3).mean_return for x in folders]
    assert group["mean_returns"] == alone
    assert (
        group["low"] < group["iqm"] == pytest.approx(np.mean(alone))
        and group["iqm"] < group["high"]
    )
    text = fastdt("eval", *folders)
    assert "95% interval" in text and "too narrow" in text and "wrote comparison-2.png" in text


def test_mistakes_are_named(fastdt, runs):
    Policy.load(runs / "a", env_id="Hopper-v4").save("hopper")
    Policy.load(runs / "a", spec={"env_options": {"max_episode_steps": 9}}).save("longer")
    shutil.copytree(runs / "a", "damaged")
    Path("damaged/state.safetensors").write_bytes(b"x" * 20)
    for others, message in [
        ([runs / "a"], "is given twice"),
        (["hopper"], "differ in its id"),
        (["longer"], "differ in max_episode_steps"),
        (["hopper", "--env", "Hopper-v4"], "a: the policy reads observations"),
        (["damaged"], "truncated or damaged"),
        (["runs/absent"], "there is no checkpoint at runs/absent"),
        (["Hopper-v4"], "Name an environment with --env"),
        ([runs / "b", "--targets", "1,2"], "--targets does not go with several runs"),
    ]:
        assert message in fastdt("eval", runs / "a", *others)
