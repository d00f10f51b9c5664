"""Where episodes end when a table's flags are misnamed, missing or stay on."""

import gymnasium
import h5py
import numpy as np
import pytest

from fastdt.data import TrajectoryBuffer
from tests.data.recordings import (
    Played,
    assert_holds,
    columns_of,
    flat,
    joined,
    lengths_of,
    only,
    play_all,
)
from tests.data.test_tables import in_groups, write_hdf5, write_npz

LIMIT = 30
LENGTHS = [30, 12, 30, 30, 21, 9, 30, 17, 25]
NOISE = flat(play_all(LENGTHS, LIMIT, "noise"))


@pytest.mark.parametrize("write", [write_hdf5, write_npz])
@pytest.mark.parametrize("name", ["fell", "episodeOver", "infos/time_is_up", "masks"])
def test_an_unknown_flag_is_never_passed_over(tmp_path, write, name):
    flag = NOISE["timeouts"] ^ (name == "masks")
    write(path := tmp_path / "data", only(NOISE, "terminals") | {name: flag.astype("f")})
    with pytest.raises(ValueError, match=f"'{name}' looks like an end flag, and marks row 29"):
        lengths_of(path)
    assert lengths_of(path, max_episode_steps=LIMIT) == LENGTHS
    assert lengths_of(path, rename={name: None}) == [42, 81, 9, 47, 25]
    if "/" not in name:
        role = "not_dones" if name == "masks" else "timeouts"
        assert lengths_of(path, rename={name: role}) == LENGTHS


def test_beside_complete_flags_only_a_telling_name_is_doubted():
    table, event = only(NOISE, "terminals", "timeouts"), np.arange(sum(LENGTHS)) == 5
    assert lengths_of(table | {"collision": event, "finished": NOISE["dones"]}) == LENGTHS
    with pytest.raises(ValueError, match="'finished' looks like an end flag"):
        lengths_of(table | {"finished": event})
    with pytest.raises(ValueError, match=r"'finished' .* step 5 of episode 0"):
        lengths_of([only(NOISE) | {"finished": event}])


def test_rename_reads_any_array_under_any_name():
    table = {"s": NOISE["observations"], "a": NOISE["actions"], "r": NOISE["rewards"]}
    rename = {"s": "observations", "a": "actions", "r": "rewards", "d": "dones"}
    assert lengths_of(table | {"d": NOISE["dones"]}, rename=rename) == LENGTHS
    with pytest.raises(ValueError, match="rename must map 's' to None or one of"):
        lengths_of(table, rename={"s": "pictures"})


@pytest.mark.parametrize("block_bytes", [200, 2**21])
def test_a_jump_ends_an_episode_although_others_are_flagged(monkeypatch, block_bytes):
    monkeypatch.setattr("fastdt.data.store.BLOCK_BYTES", block_bytes)
    episodes = play_all(LENGTHS, LIMIT)
    episodes[7] = episodes[7]._replace(terminated=False)  # the first file's unflagged tail
    table = only(flat(episodes), "terminals", "timeouts", "next_observations")
    table["timeouts"][sum(LENGTHS[:8]) - 1] = False
    assert_holds(TrajectoryBuffer.load(table), episodes)


def test_rounding_is_no_jump():
    table = only(NOISE, "terminals", "timeouts", "next_observations")
    outcomes = table["next_observations"].copy()
    outcomes[::7] = np.nextafter(outcomes[::7], np.float32(np.inf))
    assert lengths_of(table | {"next_observations": outcomes}) == LENGTHS


@pytest.mark.parametrize("kind", ["smooth", "noise"])
def test_joined_files_without_outcomes(kind):
    lengths = [30, 30, 11, 30, 14, 30, 30]
    table = only(flat(play_all(lengths, LIMIT, kind)), "terminals", "timeouts")
    table["terminals"][sum(lengths[:5]) - 1] = False
    if kind == "smooth":
        assert lengths_of(table) == lengths
    else:
        with pytest.raises(ValueError, match="episode 4 has 44 steps, but others time out after"):
            lengths_of(table)


def cartpole(n_episodes, limit):
    env, rng = gymnasium.make("CartPole-v1", max_episode_steps=limit), np.random.default_rng(0)
    for number in range(n_episodes):
        states, actions, ends = [env.reset(seed=number)[0]], [], (False, False)
        while not any(ends):
            balanced = states[-1] @ [0.03, 0.06, 1, 0.4] > 0
            actions.append(int(balanced if number % 3 else rng.integers(2)))
            state, _, *ends, _ = env.step(actions[-1])
            states.append(state)
        yield Played(np.array(states), np.array(actions), rng.random(len(actions), "f"), ends[0])


@pytest.mark.parametrize("name", ["terminals", "dones"])
def test_an_unmarked_time_limit_is_found_in_the_observations(name):
    episodes = list(cartpole(14, limit=120))
    table = flat(episodes)
    assert table["timeouts"].sum() > 5
    assert_holds(TrajectoryBuffer.load(only(table) | {name: table["terminals"]}), episodes)


def test_an_unmarked_time_limit_is_found_where_episodes_start_again():
    episodes = play_all(LENGTHS * 2, LIMIT, "grid")  # a reset is no larger than some steps
    assert_holds(TrajectoryBuffer.load(only(flat(episodes), "terminals")), episodes)


def test_a_clock_that_wraps_is_no_reset():
    episodes = play_all([100, 110, 90, 120, 105], limit=None)
    for episode in episodes:
        episode.observations[:, 0] = np.arange(len(episode.observations)) % 24
    assert_holds(TrajectoryBuffer.load(only(flat(episodes), "terminals")), episodes)


def test_one_reset_is_too_few_to_split_by_without_the_environments_limit():
    episodes = play_all([12, 30, 21, 9, 17, 25], LIMIT)
    table = only(flat(episodes), "terminals")
    with pytest.raises(ValueError, match="seem to be reset after row 41"):
        lengths_of(table)
    assert_holds(TrajectoryBuffer.load(table, env_time_limit=LIMIT), episodes)


def test_the_environments_limit_gives_way_to_the_data():
    episodes = play_all([40, 35, 50, 45], limit=None)
    for names in (["terminals"], ["dones"], ["terminals", "next_observations"]):
        assert_holds(
            TrajectoryBuffer.load(only(flat(episodes), *names), env_time_limit=20), episodes
        )
    with pytest.raises(ValueError, match="the environment's time limit is 20"):
        lengths_of(only(NOISE, "dones"), env_time_limit=20)


@pytest.mark.parametrize("form", ["flat", "listed"])
def test_dones_at_the_time_limit_are_time_outs(form):
    listed = [only(columns_of(episode), "dones") for episode in play_all(LENGTHS, LIMIT, "noise")]
    source = listed if form == "listed" else joined(listed)
    buffer = TrajectoryBuffer.load(source, env_time_limit=LIMIT)
    assert buffer.episodes.terminated.tolist() == [length < LIMIT for length in LENGTHS]


def at_goal(kind):
    """Six runs of 40 steps, which reach the goal, leave it, or time out there."""
    table = flat(play_all([40] * 6, 40, kind))
    table["terminals"][np.r_[10:16, 20:25, 70:80, 130:141, 205:206, 230:240]] = True
    return table


@pytest.mark.parametrize("kind", ["smooth", "noise"])
@pytest.mark.parametrize("names", [["timeouts"], ["next_observations"], ["episode_ids"], []])
def test_runs_go_on_at_the_goal(kind, names):
    table = only(at_goal(kind), "terminals", *names)
    episodes = TrajectoryBuffer.load(table, env_time_limit=None if names else 40).episodes
    assert episodes.lengths.tolist() == [40] * 6
    assert episodes.terminated.tolist() == [False, True, False, False, False, True]


def test_listed_runs_go_on_at_the_goal():
    table = only(at_goal("noise"), "terminals")
    listed = [{name: rows[i : i + 40] for name, rows in table.items()} for i in range(0, 160, 40)]
    assert lengths_of(listed) == [40] * 4


def test_flags_that_may_have_stayed_on_are_refused_without_other_evidence():
    with pytest.raises(ValueError, match="consecutive rows, as from row 10"):
        lengths_of(only(at_goal("noise"), "terminals"))


@pytest.mark.parametrize("outcomes", ["final", "reset", None])
def test_true_episodes_of_one_step_stay_apart(outcomes):
    lengths = [20, 1, 1, 15, 1, 18, 25, 9]
    table = flat(play_all(lengths, limit=None))
    if outcomes == "reset":
        table["next_observations"] = np.roll(table["observations"], -1, 0)
    assert lengths_of(only(table, "dones", *["next_observations"] * bool(outcomes))) == lengths


def test_observations_that_never_show_a_reset_do_not_overrule_flags():
    lengths = [20, 1, 15, 1, 18, 1, 25]
    table = only(flat(play_all(lengths, limit=None)), "terminals")
    assert lengths_of(table | {"observations": np.arange(sum(lengths))}) == lengths


def test_robomimic_demonstrations_are_read_whole(tmp_path):
    episodes, demos = play_all(range(8, 20), limit=None), {}
    for number, episode in enumerate(episodes):
        table = columns_of(episode)
        table["dones"][[2, -2]] = True
        demos[f"data/demo_{number}"] = {
            **{name: table[name] for name in ("actions", "rewards", "dones")},
            "states": np.zeros((len(table["dones"]), 9)),
            "obs/arm": table["observations"],
            "next_obs/arm": table["next_observations"],
        }
    write_hdf5(tmp_path / "data", in_groups(demos) | {"mask/train": [b"demo_0"]})
    buffer = TrajectoryBuffer.load(tmp_path / "data")
    assert buffer.episodes.lengths.tolist() == list(range(8, 20))
    np.testing.assert_equal(buffer.episode(11).observations, {"arm": episodes[11].observations})


def test_a_listed_table_of_two_episodes_is_refused():
    table = joined([columns_of(episode) for episode in play_all([5, 6], limit=None)])
    for name in ("next_observations", "episode_starts"):
        with pytest.raises(ValueError, match=f"{name} of episode 0 .* at step 4"):
            lengths_of([only(table, name)])


def test_interleaved_episodes_come_in_the_order_in_which_they_began(tmp_path):
    table = only(flat(play_all([9, 5, 7, 4], None), n_envs=2), "dones", "next_observations")
    with h5py.File(path := tmp_path / "data", "w") as file:
        for name, rows in table.items():
            file.create_dataset(name, data=rows, chunks=(3, *rows.shape[1:]), compression="gzip")
    assert lengths_of(path) == [9, 5, 4, 7]
    assert lengths_of(path, max_steps=15) == [9, 5]


def test_interleaved_rows_whose_outcome_is_the_reset():
    episodes = play_all(LENGTHS, LIMIT)
    table = flat(episodes, n_envs=3)
    for env in range(3):
        rows = np.flatnonzero(table["env_ids"] == env)
        table["next_observations"][rows[:-1]] = table["observations"][rows[1:]]
    assert sorted(lengths_of(only(table, "dones", "next_observations"))) == sorted(LENGTHS)


def test_unrelated_members_of_a_file_are_ignored(tmp_path):
    with h5py.File(path := tmp_path / "data", "w") as file:
        file.update(only(NOISE, "dones"))
        file["broken"], file["empty"] = h5py.SoftLink("/nowhere"), h5py.Empty("f")
        file["type"], file["episode"] = np.dtype("f"), 3
        file["metadata/reset_noise"], file["metadata/again"] = 0.1, h5py.SoftLink("/metadata")
        file.create_dataset("notes", data=["a"] * sum(LENGTHS), chunks=True)
    assert lengths_of(path) == LENGTHS
