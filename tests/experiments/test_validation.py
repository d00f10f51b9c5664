"""Held-out episodes in training, and `fastdt.validate`."""

import json
from pathlib import Path

import numpy as np
import pytest

from fastdt import Policy, TrajectoryBuffer, train, validate
from fastdt.training.parts.batches import ToModelUnits
from tests.episodes import (
    MEMORY_VARIANTS,
    VARIANTS,
    model_outputs,
    random_checkpoint,
    random_episode,
)
from tests.spaces import ACTIONS, OBSERVATIONS, checkpoint_for, samples
from tests.training.runs import TINY, logged, random_data, same_weights

SMALL = {"width": 32, "n_layers": 1, "context": 2, "learning_rate": 1e-2, "dropout": 0}


def control_data(n_episodes, noise, shuffled=False, seed=0):
    """The action is 10 times the first value, with noise. The other values mean nothing."""
    rng, data = np.random.default_rng(seed), TrajectoryBuffer(10_000)
    for observations in rng.uniform(-1, 1, (n_episodes, 10, 8)):
        actions = rng.normal(10 * observations[:, :1], noise)
        data.add_episode(
            observations, rng.permutation(actions) if shuffled else actions, np.ones(10)
        )
    return data


@pytest.mark.parametrize("seed", range(3))
def test_it_tells_a_good_policy_from_one_trained_on_shuffled_actions(seed):
    errors = {}
    for name in ("good", "shuffled"):
        train(control_data(200, 0.1, name == "shuffled", seed), name, steps=150, seed=seed, **SMALL)
        result = validate(name, control_data(30, 0.1, seed=seed + 10))
        errors[name] = result.policy[0] / result.mean_action[0]
        assert result.held_out and result.trained_on is None
    assert errors["good"] < 0.15 and errors["shuffled"] > 0.8


@pytest.mark.parametrize("seed", range(3))
def test_it_shows_overfitting_and_keeps_the_policy_from_before(seed):
    data = control_data(30, 3, seed=seed)
    result = train(data, "run", steps=500, eval_every=10, validation=0.5, seed=seed, **SMALL)
    losses = logged(Path("run"), "validation_loss")
    assert result.best_step == min(losses, key=losses.get) < 250
    assert result.validation_loss > 1.1 * result.best_validation_loss > 5 * result.loss
    best, last = (validate(source, data) for source in ("run", result.checkpoint))
    assert len(last.lengths) == 15 and last.held_out
    assert last.policy > 5 * last.trained_on and last.policy > best.policy
    assert Path("run/policy.safetensors").read_bytes() == result.best_checkpoint.read_bytes()


@pytest.mark.usefixtures("no_curves")
def test_no_held_out_step_is_trained_on(monkeypatch):
    data, seen, convert = TrajectoryBuffer(1000), {True: set(), False: set()}, ToModelUnits.__call__
    for number in range(20):
        data.add_episode(np.full((5, 1), float(number)), np.linspace(-1, 1, 5), np.ones(5))

    def spy(self, windows):
        spy.episodes = set(windows.observations[windows.mask].ravel().tolist())
        return convert(self, windows)

    def loss(batch):
        seen[batch.model.training] |= spy.episodes
        return batch.loss

    monkeypatch.setattr(ToModelUnits, "__call__", spy)
    train(data, "run", loss=loss, **TINY | {"batch_size": 32})
    assert (len(seen[True]), len(seen[False]), seen[True] & seen[False]) == (18, 2, set())
    assert len(validate("run", data).lengths) == 2


@pytest.mark.usefixtures("no_curves")
@pytest.mark.parametrize("model", ["decision", "trajectory"])
def test_a_validated_run_resumes_exactly(model):
    settings = TINY | {"validation": 0.4, "model": model}
    whole = train(random_data(), "whole", **settings)
    train(random_data(), "parts", callbacks=lambda line: line["step"] == 6, **settings)
    parts = train(random_data(), "parts", resume=True)
    assert same_weights(Path("whole"), Path("parts"))
    assert (parts.best_step, parts.validation_loss) == (whole.best_step, whole.validation_loss)
    assert np.isfinite(validate("parts", random_data()).policy).all()


@pytest.mark.usefixtures("no_curves")
def test_what_is_held_out_by_default():
    def holds_out(data, **settings):
        return train(data, "run", overwrite=True, **TINY | settings).validation_loss is not None

    data = control_data(10, 0.1)
    assert holds_out(data) and not holds_out(random_data())  # which has only five episodes
    assert not holds_out(data, validation=0) and not Path("run/latest.safetensors").exists()
    assert validate("run", data).held_out is False and "flatter" in str(validate("run", data))
    assert validate(Policy.load("run"), data).held_out is None
    pendulum = {"env": "Pendulum-v1", "eval_episodes": 1, "eval_every": 12}
    assert not holds_out(random_data(), **pendulum)
    assert holds_out(random_data(), validation=0.01, **pendulum)
    with pytest.raises(ValueError, match="the dataset has only one"):
        holds_out(control_data(1, 0), validation=0.5)


@pytest.mark.parametrize("name", ["small", "sliding", "small_image", "d3rlpy_discrete", "gtrxl_dt"])
def test_the_predictions_are_the_models_after_the_logged_history(name):
    spec = (VARIANTS | MEMORY_VARIANTS)[name]
    checkpoint, rng, expected = random_checkpoint(spec), np.random.default_rng(0), []
    data, discrete = TrajectoryBuffer(10_000), spec.head == "categorical"
    for seed, length in enumerate([1, 17, 2, 9] + [3] * 70):  # more than one batch of them
        episode = random_episode(spec, length, seed)
        actions = rng.integers(3, size=length) if discrete else rng.uniform(-1, 1, (length, 3))
        data.add_episode(episode.observations, actions, episode.rewards)
        outputs = model_outputs(checkpoint, episode, actions, episode.rewards.sum())
        expected += list(outputs.argmax(-1, keepdims=True) if discrete else np.tanh(outputs))
    np.testing.assert_allclose(validate(checkpoint, data).predicted, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("observed", "allowed"), list(zip(OBSERVATIONS, 2 * [*ACTIONS], strict=False))
)
def test_a_policy_reproduces_its_own_episodes_in_every_space(observed, allowed):
    observed, allowed = OBSERVATIONS[observed], ACTIONS[allowed]
    policy = Policy(checkpoint_for(observed, allowed))
    data = TrajectoryBuffer(100, observation_space=observed, action_space=allowed)
    observations = samples(observed, 9)
    data.add_episode(observations, [policy.act(obs, 1.0) for obs in observations], np.ones(9))
    result = validate(policy, data, target_return=30)
    np.testing.assert_allclose(result.policy, result.metric == "accuracy", atol=1e-5)
    assert len(result.channels) == np.prod(allowed.shape)


@pytest.mark.usefixtures("no_curves")
def test_episodes_are_told_apart_by_all_their_steps_and_copies_count_as_seen():
    rng, data = np.random.default_rng(0), TrajectoryBuffer(1000)
    for steps in rng.normal(size=(40, 12, 2)) * (np.arange(12) % 9 == 3)[:, None]:  # mostly at rest
        data.add_episode(steps, steps[:, :1], np.ones(12))
    train(data, "run", **TINY)
    assert len(validate("run", data).lengths) == 4
    copies = TrajectoryBuffer(1000)
    for index in [0, 1] * 20:
        copies.add_episode(*data.episode(index))
    assert train(copies, "copies", **TINY).validation_loss is not None
    result = validate("copies", copies)
    assert (result.held_out, len(result.lengths)) == (False, 40)


@pytest.mark.usefixtures("no_curves")
def test_what_a_starting_policy_has_seen_is_never_held_out(fastdt):
    old, grown, other = control_data(60, 0), control_data(80, 0), control_data(20, 0, seed=1)
    train(old, "first", validation=0, **TINY)
    train(grown, "second", init="first", steps=2)
    new_actions = np.concatenate([grown.episode(index).actions for index in range(60, 80)])
    result = validate("second", grown)
    assert (
        result.held_out and len(result.lengths) == 8 and np.isin(result.logged, new_actions).all()
    )
    train(other, "third", init="second", steps=2)
    grown.save("grown.buffer")
    assert validate("third", old).held_out is False
    fastdt("train", "grown.buffer", "--out=told", "--init=first", "--fact=context=2", "--steps=2")
    assert validate("told", old).held_out is False
    train(other, "unknown", init=Policy.load("first"), steps=2)
    assert validate("unknown", old).held_out is None


@pytest.mark.usefixtures("no_curves")
def test_a_run_knows_how_it_used_its_data():
    rng = np.random.default_rng(0)
    arrays = {"observations": rng.normal(size=(400, 3)), "actions": rng.uniform(-1, 1, (400, 1))}
    arrays |= {"rewards": np.arange(400.0), "terminals": np.zeros(400, bool)}
    env = {"env": "Pendulum-v1", "env_options": {"max_episode_steps": 10}, "eval_episodes": 0}
    train(arrays, "best", best_fraction=0.5, validation=0.1, **env, **TINY)
    result = validate("best", arrays)
    assert result.lengths.tolist() == [10, 10]
    assert np.isin(result.logged, arrays["actions"][200:].astype(np.float32)).all()

    def effort(observations, actions):
        return -np.abs(actions[:, 0])

    train(arrays, "own", rewards=effort, **env, **TINY)
    with pytest.raises(ValueError, match="rewards came from a function"):
        validate("own", arrays)
    assert validate("own", arrays, rewards=effort).held_out is False


def test_actions_in_other_units_give_their_whole_error():
    data = TrajectoryBuffer(10)
    data.add_episode(np.zeros((4, 5)), np.full((4, 3), 57.5), np.ones(4))
    assert (validate(random_checkpoint(action_low=-1, action_high=1), data).policy > 56).all()


def test_the_baselines():
    data = TrajectoryBuffer(10)
    for actions in ([0, 0, 6], [2]):
        data.add_episode(np.zeros((len(actions), 5)), np.outer(actions, [1, 2, 0.0]), actions)
    result = validate(random_checkpoint(), data)
    np.testing.assert_allclose(result.mean_action, np.sqrt(24 / 4) * np.array([1, 2, 0]))
    np.testing.assert_allclose(result.previous_action, np.sqrt(40 / 4) * np.array([1, 2, 0]))
    choices = TrajectoryBuffer(10)
    choices.add_episode(np.zeros((5, 5)), [0, 2, 1, 2, 2], np.ones(5))
    result = validate(random_checkpoint(VARIANTS["d3rlpy_discrete"]), choices)
    assert (result.mean_action, result.previous_action) == (3 / 5, 1 / 5)


def write_log(file, columns, n_trials):
    rng = np.random.default_rng(0)
    values = rng.uniform(-1, 1, (300, 4))[: 10 * n_trials]
    table = dict(zip(["q_a", "q_b", "u_$x$", "u_[y]"], values.T, strict=True))
    table["trial"] = np.arange(10 * n_trials) // 10
    rows = np.transpose([table[name] for name in columns])
    np.savetxt(file, rows, "%.6g", ",", header=",".join(columns), comments="")


@pytest.mark.usefixtures("no_curves")
@pytest.mark.parametrize("trains_on_names", [True, False])
def test_episodes_are_known_with_and_without_their_columns_names(trains_on_names):
    write_log("arm.csv", ["trial", "q_a", "q_b", "u_$x$", "u_[y]"], 20)
    named = TrajectoryBuffer.load(
        "arm.csv", observations=["q_b", "q_a"], actions=["u_[y]", "u_$x$"], episode="trial"
    )
    unnamed = TrajectoryBuffer(1000)
    for index in range(named.n_episodes):
        unnamed.add_episode(*named.episode(index))
    trained_on, given = (named, unnamed) if trains_on_names else (unnamed, named)
    train(trained_on, "run", behavior_cloning=True, validation=0, **TINY)
    assert validate("run", given).held_out is False


def test_the_command_reads_a_log_as_its_run_did(fastdt):
    columns = ["trial", "q_a", "q_b", "u_$x$", "u_[y]"]
    write_log("arm.csv", columns, 20)
    reading = "--observations", "q_*", "--actions", "u_*", "--episode", "trial"
    trained = fastdt(
        "train", "arm.csv", "--out", "run", "--behavior-cloning", "--steps", 4, *reading
    )
    assert "on held-out episodes" in trained
    text = fastdt("eval", "run", "--data", "arm.csv")
    assert "2 episodes (20 steps) that training never saw" in text and "This cannot show" in text
    assert "u_[y]" in text and Path("validation.png").stat().st_size

    def report(*arguments):
        return json.loads(fastdt("eval", *arguments, "--json", "--plot", "p.svg", "--overwrite"))

    first = report("run", "--data", "arm.csv")
    write_log("reordered.csv", columns[::-1], 20)
    assert report("run", "--data", "reordered.csv") == first
    assert "policy's order is q_a, q_b" in fastdt(
        "train", "reordered.csv", "--init", "run", "--out", "more", *reading
    )
    write_log("shifted.csv", ["trial", "q_b", "u_$x$", "u_[y]", "q_a"], 20)
    Path("shifted.csv").write_text(Path("shifted.csv").read_text().replace("q_a", "q_z"))
    assert "policy's order is" in fastdt("eval", "run", "--data", "shifted.csv")
    write_log("longer.csv", columns, 30)
    assert report("run", "--data", "longer.csv")["episodes"] == 12
    assert report("run", "--data", "longer.csv", "--episodes", 5)["episodes"] == 5
    Policy.load("run").save("arm.fastdt")
    alone = report("arm.fastdt", "--data", "arm.csv", *reading)
    assert (alone["episodes"], alone["held_out"], alone["channels"]) == (20, None, columns[3:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "other.buffer"], r"observations are Box(3), but the model reads Box(5)"),
        (["--data", "unrewarded.buffer"], "the dataset has no rewards"),
        (["--data", "other.buffer", "--env", "Hopper-v4"], "--env does not go with --data"),
        (["--data", "other.buffer", "--data-option", "source=3"], "no option 'source'"),
        (["--data", "other.buffer", "--fact", "contxt=3"], "did you mean context"),
        (["--episode", "trial"], "says how to read --data"),
    ],
)
def test_mistakes_are_named_and_leave_no_plot(fastdt, arguments, message):
    random_checkpoint().save("run")
    random_data().save("other.buffer")
    (data := TrajectoryBuffer(9)).add_episode(np.zeros((2, 5)), np.zeros((2, 3)))
    data.save("unrewarded.buffer")
    assert message in fastdt("eval", "run", *arguments)
    assert not list(Path().glob("*.png"))
