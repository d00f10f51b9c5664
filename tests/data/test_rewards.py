"""Datasets without rewards, or with a success flag for them, and how episodes were told apart."""

import numpy as np
import pytest
from numpy.testing import assert_equal

from fastdt.data import readers
from fastdt.data.readers.tables import ReadOptions, StartOver
from tests.data.test_tables import (
    DONES,
    FLAT,
    LENGTHS,
    STEPS,
    changed,
    in_groups,
    split,
    write_hdf5,
    write_npz,
    write_pickle,
)

BARE = changed(FLAT, rewards=None)
SUCCESS = np.array([0, 1, 1, 1, 0, 1, 0, 1, 0, 0, 0], bool)
FIRST_SUCCESS = [0, 1, 0, 1, 0, 1, 0, 0, 0, 0, 0]


def write_list(path, table):
    write_pickle(path, split(table))


def write_groups(path, table):
    write_hdf5(path, in_groups({f"traj_{i}": each for i, each in enumerate(split(table))}))


def read_file(path, **options):
    """The dataset, and its blocks."""
    with readers.open_dataset(path, ReadOptions(**options)) as dataset:
        return dataset, list(dataset.blocks)


@pytest.fixture(params=[write_hdf5, write_npz, write_list, write_groups])
def read(request, tmp_path):
    """Whether a table has rewards, and what they are."""

    def write_and_read(table, **options):
        request.param(tmp_path / "data", table)
        dataset, blocks = read_file(tmp_path / "data", **options)
        assert_equal(np.concatenate([block.lengths for block in blocks]), LENGTHS)
        return dataset.environment.has_rewards, np.concatenate([b.rewards for b in blocks])

    return write_and_read


def test_without_rewards_they_are_zeros(read):
    others = {"timestamp": np.arange(STEPS) / 30, "success": SUCCESS, "qpos": np.ones((STEPS, 2))}
    assert_equal(read(BARE | others), (False, np.zeros(STEPS)))
    assert_equal(read(FLAT, rename={"rewards": None}), (False, np.zeros(STEPS)))
    assert_equal(read(FLAT), (True, FLAT["rewards"]))


@pytest.mark.parametrize("name", ["r", "envReward", "gain"])
def test_rewards_under_an_unknown_name_are_not_dropped(read, name):
    table = BARE | {name: FLAT["rewards"]}
    with pytest.raises(ValueError, match=f"rewards.* are missing, but '{name}' could.*rename"):
        read(table)
    assert_equal(read(table, rename={name: "rewards"}), (True, FLAT["rewards"]))
    assert_equal(read(table, rewards=name), (True, FLAT["rewards"]))
    assert_equal(read(table, rename={name: None}), (False, np.zeros(STEPS)))


def test_rewards_inside_a_group_are_not_dropped(read):
    table = BARE | {"next/reward": FLAT["rewards"]}
    with pytest.raises(ValueError, match="'next/reward' could be them"):
        read(table)
    assert_equal(read(table, rewards="next/reward"), (True, FLAT["rewards"]))


def test_a_chosen_array_replaces_the_rewards(read):
    table = FLAT | {"shaped": np.arange(STEPS), "infos/success": SUCCESS}
    assert_equal(read(table, rewards="shaped")[1], np.arange(STEPS))
    assert_equal(read(table, success="infos/success"), (True, np.array(FIRST_SUCCESS)))
    assert_equal(read(table, success="terminals")[1], FLAT["terminals"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"success": "won"}, "no array 'won'|won is missing"),
        ({"success": "rewards"}, "rewards.* must be 0 or 1"),
    ],
)
def test_a_wrong_choice_is_named(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(FLAT, **options)


@pytest.mark.parametrize(
    ("entry", "name", "expected"),
    [
        ({"won": True}, "won", [0, 0, 1]),
        ({"won": [1, 0, 1, 1]}, "won", [0, 1, 0]),  # one for each observation
        ({"infos": [{"won": False}, {"won": True}, {"won": True}]}, "infos/won", [0, 1, 0]),
    ],
)
def test_an_episodes_success(entry, name, expected):
    (block,) = readers.read_object([split(BARE)[0] | entry], ReadOptions(success=name)).blocks
    assert block.rewards.tolist() == expected


def test_all_episodes_or_none_have_rewards():
    with pytest.raises(ValueError, match="rewards of episode 2 are missing, but episode 0 has"):
        readers.read_object(split(FLAT)[:2] + split(BARE)[2:], ReadOptions())


@pytest.mark.parametrize("names", [list(BARE), ["observations", "actions"]])
def test_a_column_of_episodes_without_rewards(names):
    columns = {name: [episode[name] for episode in split(BARE)] for name in names}
    dataset = readers.read_object(columns, ReadOptions())
    assert [len(block.rewards) for block in dataset.blocks] == LENGTHS.tolist()
    gains = [episode["rewards"] for episode in split(FLAT)]
    with pytest.raises(ValueError, match="'gain' could be them"):
        readers.read_object(columns | {"gain": gains}, ReadOptions())


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        (FLAT, {}, "terminals and timeouts"),
        (changed(FLAT, timeouts=None), {}, "terminals and jumps in next_observations"),
        (FLAT | {"is_last": DONES}, {}, "is_last"),
        (FLAT | {"episode": np.repeat(np.arange(5), LENGTHS)}, {}, "episode"),
        (FLAT, {"max_episode_steps": 2}, "terminals and timeouts and a time limit of 2 steps"),
        (split(FLAT), {}, "one entry an episode"),
    ],
)
def test_how_episodes_were_told_apart(table, options, expected):
    assert readers.read_object(table, ReadOptions(**options)).split_by == expected


def test_jumps_that_show_only_while_reading_are_told_too():
    table = FLAT | {"terminals": np.zeros(STEPS), "timeouts": np.arange(STEPS) == 7}
    with pytest.raises(StartOver) as again:
        list(readers.read_object(table, ReadOptions()).blocks)
    assert again.value.split_by == "timeouts and jumps in next_observations"
