"""The channels' ranges and names that training stores in a policy."""

import numpy as np
import pytest
from typer.testing import CliRunner

import fastdt
from fastdt import TrajectoryBuffer
from fastdt.cli import app
from fastdt.interop import load_checkpoint
from fastdt.training.parts import data_range
from fastdt.training.parts.config import HindsightConfig, RunConfig
from tests.training.online import buffer_in
from tests.training.runs import TINY, TINY_FLAGS, random_data
from tests.training.test_channels import steps, trained

pytestmark = [
    pytest.mark.usefixtures("no_curves"),
    pytest.mark.filterwarnings("error::fastdt.health.OutOfRangeWarning"),
]
MODELS = [{}, {"behavior_cloning": True}, {"model": "trajectory", "bins": 8}]


def extent(rows):
    rows = np.reshape(rows, (-1, np.shape(rows)[-1]))
    return np.array([rows.min(0), rows.max(0)])


@pytest.mark.parametrize("settings", MODELS)
def test_the_range_leaves_outliers_out_and_warnings_use_the_names(tmp_path, settings):
    observations, actions = steps()
    observations[3, 3] = 0
    expected = extent(observations)
    observations[3, 3, 1], actions[5, 5] = -9999, 9999
    names = {"observation_names": ("x", "tilt", "z"), "action_names": ("hip",)}
    with (
        pytest.warns(UserWarning, match="normalisation of tilt$"),
        pytest.warns(UserWarning, match="^hip lies from"),
    ):
        policy = trained(observations, actions, tmp_path, **names, **settings).checkpoint
    np.testing.assert_array_equal(data_range.stored(policy), expected)
    assert names.items() <= vars(policy.acting).items()


@pytest.mark.parametrize("settings", MODELS)
def test_init_widens_the_range_and_keeps_the_names(tmp_path, settings):
    first, actions = steps()
    second = first * np.float32([2, 0.5, 1]) + np.float32([0, 0, 1])
    trained(first, actions, tmp_path / "a", observation_names="x,y,z", **settings)
    policy = trained(second, actions, tmp_path / "b", init=tmp_path / "a", **settings).checkpoint
    np.testing.assert_array_equal(data_range.stored(policy), extent([first, second]))
    assert policy.acting.observation_names == ("x", "y", "z")


def test_images_have_no_range(tmp_path):
    fastdt.train(random_data((1, 8, 8)), tmp_path, **TINY)
    assert load_checkpoint(tmp_path).acting.data_low is None


@pytest.mark.parametrize("settings", MODELS)
def test_a_wrong_number_of_names_is_refused(tmp_path, settings):
    observations, actions = steps()
    with pytest.raises(ValueError, match="observation_names has 1 names, but the model needs 3"):
        trained(observations * [1, 1, 0], actions, tmp_path, observation_names=["x"], **settings)


def test_names_come_from_flags_and_files_and_stay_on_resuming(tmp_path):
    random_data().save(data := tmp_path / "data")
    (config := tmp_path / "names.toml").write_text('action_names = ["hip"]')
    flags = ["--out", out := tmp_path / "run", "--config", config, "--observation-names", "x, y,z"]
    for more in ([], ["--resume"]):
        result = CliRunner().invoke(app, [*map(str, ["train", data, *flags]), *TINY_FLAGS, *more])
        assert result.exit_code == 0, result.output
    acting = load_checkpoint(out).acting
    assert (acting.observation_names, acting.action_names) == (("x", "y", "z"), ("hip",))
    with pytest.raises(ValueError, match="resuming cannot change"):
        fastdt.train(data, out, resume=True, action_names=["knee"])


def test_evaluation_in_a_run_does_not_warn(tmp_path):
    observations, actions = steps()
    trained(observations / 1000, actions, tmp_path, env="Pendulum-v1", eval_episodes=1)


def test_an_online_range_follows_the_data_without_a_warning(tmp_path):
    observations, actions = steps()
    data = TrajectoryBuffer(100)
    data.add_episode(observations[0] / 1000, actions[0], np.ones(40))
    start = fastdt.train(data, tmp_path / "start", **TINY).checkpoint
    rounds = {"steps": 4, "updates_per_round": 2, "episodes_per_round": 2, "eval_episodes": 1}
    result = fastdt.finetune(start, data, out := tmp_path / "run", env="Pendulum-v1", **rounds)
    held = buffer_in(out)
    episodes = map(held.episode, range(held.n_episodes))
    seen = np.concatenate([x.observations[: len(x.rewards)] for x in episodes])
    stored = data_range.stored(load_checkpoint(result.checkpoint))
    np.testing.assert_array_equal(stored, extent(seen))


def test_a_round_widens_the_range_but_for_outliers_and_goals_share_it():
    ramp, data = np.linspace(0, 1, 101)[:, None], TrajectoryBuffer(1000)
    spiked = np.where(ramp == 0.5, 1e6, ramp)
    for scale in (50, 5):  # Only the newest episode counts.
        parts = {"achieved_goal": scale * ramp, "desired_goal": -ramp, "sensor": spiked}
        data.add_episode(parts, ramp, ramp[:, 0])
    span = np.array([[0.0] * 3, [0.5] * 3])
    plain, goals = RunConfig(), HindsightConfig(hindsight="final")
    observed = data.layout.observation_spaces
    assert data_range.widened(span, data, 1, observed, plain).tolist() == [[0, -1, 0], [5, 0.5, 1]]
    assert data_range.widened(span, data, 1, observed, goals).tolist() == [[-1, -1, 0], [5, 5, 1]]
