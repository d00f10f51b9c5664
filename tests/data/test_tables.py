"""The same episodes saved in the many ways that people save them, and files that are wrong."""

import collections
import pickle

import h5py
import numpy as np
import pytest
from numpy.testing import assert_equal

from fastdt.data import TrajectoryBuffer

LENGTHS = np.array([3, 1, 4, 1, 2])
TERMINATED = [True, True, False, False, False]  # then two time-outs and an unflagged tail
ENDS = LENGTHS.cumsum()
STEPS = ENDS[-1]
_rng = np.random.default_rng(0)
OBSERVATIONS = [_rng.normal(size=(length + 1, 3)).astype(np.float32) for length in LENGTHS]
FLAT = {
    "observations": np.concatenate([episode[:-1] for episode in OBSERVATIONS]),
    "next_observations": np.concatenate([episode[1:] for episode in OBSERVATIONS]),
    "actions": _rng.normal(size=(STEPS, 2)).astype(np.float32),
    "rewards": _rng.normal(size=STEPS).astype(np.float32),
    "terminals": np.isin(np.arange(1, STEPS + 1), ENDS[:2]),
    "timeouts": np.isin(np.arange(1, STEPS + 1), ENDS[2:4]),
}
DONES = FLAT["terminals"] | FLAT["timeouts"]


def changed(table, **changes):
    return {name: value for name, value in (table | changes).items() if value is not None}


def split(table):
    pieces = {name: np.split(array, ENDS[:-1]) for name, array in table.items()}
    return [{name: pieces[name][i] for name in table} for i in range(len(LENGTHS))]


def write_hdf5(path, table):
    with h5py.File(path, "w") as file:
        for name, array in table.items():
            file.create_dataset(name, data=array)


def write_npz(path, table):
    with path.open("wb") as file:
        np.savez_compressed(file, **table)


def write_pickle(path, data, protocol=4):
    path.write_bytes(pickle.dumps(data, protocol))


@pytest.fixture
def load(tmp_path):
    def write_and_load(write, data, **options):
        write(tmp_path / "données 1.pkl", data)  # the content decides, not the name
        return TrajectoryBuffer.load(tmp_path / "données 1.pkl", **options)

    return write_and_load


def assert_same_episodes(buffer, finals=(True,) * 5):
    assert buffer.episodes.terminated.tolist() == TERMINATED
    for i, expected in enumerate(split(FLAT)):
        observations = OBSERVATIONS[i][: LENGTHS[i] + finals[i]]
        assert_equal(
            buffer.episode(i)[:3], (observations, expected["actions"], expected["rewards"])
        )


VARIANTS = {
    "clean": FLAT,
    "singular names": {name[:-1]: array for name, array in FLAT.items()},
    "short names": dict(
        zip(
            ["obs", "next_obs", "acts", "rews", "terminated", "truncated"],
            FLAT.values(),
            strict=True,
        )
    ),
    "dones for terminals": changed(FLAT, terminals=None, dones=FLAT["terminals"]),
    "dones for both": changed(FLAT, terminals=None, dones=DONES),
    "dones beside terminals": changed(FLAT, timeouts=None, dones=DONES),
    "timeouts on terminals too": changed(FLAT, timeouts=DONES),
    "no timeouts": changed(FLAT, timeouts=None),
    "timeouts never set": changed(FLAT, timeouts=np.zeros(STEPS)),
    "a vector environment of one": {name: array[:, None] for name, array in FLAT.items()},
    "float64 and float flags": {name: array.astype(float) for name, array in FLAT.items()},
    "big-endian": {name: array.astype(">f4") for name, array in FLAT.items()},
    "columns": {name: array.reshape(STEPS, -1) for name, array in FLAT.items()},
    "Fortran order": {name: np.asfortranarray(array) for name, array in FLAT.items()},
    "other arrays": FLAT | {"infos/qpos": np.full(7, np.nan), "name": np.bytes_("hopper")},
    "T + 1 observations": changed(
        FLAT, next_observations=None, observations=np.concatenate(OBSERVATIONS)
    ),
}


@pytest.mark.parametrize("write", [write_hdf5, write_npz, write_pickle])
@pytest.mark.parametrize("variant", VARIANTS)
def test_flat_variants_give_the_same_episodes(load, write, variant):
    assert_same_episodes(load(write, VARIANTS[variant]))


@pytest.mark.parametrize(
    "variant", [name for name in VARIANTS if name not in ("other arrays", "T + 1 observations")]
)
def test_listed_variants_give_the_same_episodes(load, variant):
    assert_same_episodes(load(write_pickle, split(VARIANTS[variant])))


@pytest.mark.parametrize("variant", ["clean", "no timeouts", "T + 1 observations"])
@pytest.mark.parametrize("block_bytes", [1, 60])
@pytest.mark.parametrize("chunk_rows", [None, 1, 3, 11])
def test_block_boundaries_do_not_matter(tmp_path, monkeypatch, variant, block_bytes, chunk_rows):
    for module in ("store", "readers.ordering", "readers.hdf5_arrays"):
        monkeypatch.setattr(f"fastdt.data.{module}.BLOCK_BYTES", block_bytes)
    with h5py.File(tmp_path / "chunked", "w") as file:
        for name, array in VARIANTS[variant].items():
            chunks = chunk_rows and (chunk_rows, *array.shape[1:])
            file.create_dataset(name, data=array, chunks=chunks, compression=chunks and "gzip")
    assert_same_episodes(TrajectoryBuffer.load(tmp_path / "chunked"))


@pytest.mark.parametrize("variant", ["clean", "big-endian", "float64 and float flags"])
@pytest.mark.parametrize("userblock_size", [None, 512])
def test_mapped_arrays_equal_those_that_hdf5_reads(tmp_path, monkeypatch, variant, userblock_size):
    monkeypatch.setattr("fastdt.data.readers.hdf5_arrays.BLOCK_BYTES", 0)
    with h5py.File(tmp_path / "arrays", "w", userblock_size=userblock_size) as file:
        file["odd"] = np.zeros(3, np.uint8)  # misaligns what follows
        file.update(VARIANTS[variant])
    with h5py.File(tmp_path / "links", "w") as file:
        file.update({name: h5py.ExternalLink("arrays", name) for name in FLAT})
    assert_same_episodes(TrajectoryBuffer.load(tmp_path / "links"))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("variant", ["clean", "big-endian", "Fortran order"])
def test_every_pickle_protocol(load, protocol, variant):
    assert_same_episodes(load(lambda *given: write_pickle(*given, protocol), VARIANTS[variant]))


@pytest.mark.parametrize("as_list", [list, np.ndarray.tolist])
@pytest.mark.parametrize(
    "container", [collections.OrderedDict, lambda items: collections.defaultdict(list, items)]
)
def test_lists_in_place_of_arrays(load, as_list, container):
    def convert(table):
        return container({name: as_list(array) for name, array in table.items()})

    assert_same_episodes(load(write_pickle, convert(FLAT)))
    assert_same_episodes(load(write_pickle, tuple(map(convert, split(FLAT)))))


@pytest.mark.parametrize("write", [write_npz, write_pickle])
def test_a_column_of_episodes_for_each_name(load, write):
    columns = {name: np.array([e[name] for e in split(FLAT)], object) for name in FLAT}
    assert_same_episodes(load(write, columns))


def write_npy(path, data):
    with path.open("wb") as file:
        np.save(file, data)


@pytest.mark.parametrize(
    ("write", "data"),
    [
        (write_npy, FLAT),
        (write_npy, split(FLAT)),
        (write_npz, {"arr_0": split(FLAT)}),
        (write_pickle, {"trajectories": split(FLAT)}),
        (write_pickle, collections.deque(split(FLAT), maxlen=9)),
        (write_pickle, dict(reversed(list(enumerate(split(FLAT)))))),
        (lambda path, data: path.write_bytes(b"".join(map(pickle.dumps, data))), split(FLAT)),
    ],
)
def test_containers_of_episodes(load, write, data):
    assert_same_episodes(load(write, data))


def in_groups(tables):
    return {f"{group}/{name}": table[name] for group, table in tables.items() for name in table}


def test_a_group_for_each_episode(load):
    names = ["traj_8", "traj_9", "traj_10", "traj_11_failed", "traj_12"]
    groups = dict(zip(names, split(FLAT), strict=True)) | {"metadata": {"seed": 0}}
    assert_same_episodes(load(write_hdf5, in_groups(groups)))


@pytest.mark.parametrize(("group", "message"), [("train", "no number"), ("task1", "or several")])
def test_a_group_of_many_episodes_is_not_read_as_one(load, group, message):
    with pytest.raises(ValueError, match=message):
        load(write_hdf5, in_groups({group: FLAT}))


def test_rounded_next_observations_still_mark_time_outs(load):
    table = changed(FLAT, timeouts=None, next_observations=FLAT["next_observations"].astype("f2"))
    assert_equal(load(write_npz, table).episodes.lengths, LENGTHS)


def test_shuffled_rows_are_refused_despite_their_flags(load):
    rows = np.random.default_rng(0).permutation(500).astype(float)
    table = {"obs": rows, "next_obs": rows + 1, "actions": rows / 7, "rewards": rows}
    with pytest.raises(ValueError, match="shuffled"):
        load(write_npz, table | {"timeouts": rows % 50 == 49})


def test_text_in_an_observation_can_be_left_out(load):
    observations = {"arm": FLAT["observations"], "mission": np.full(STEPS, "go")}
    table = changed(FLAT, observations=observations, next_observations=None)
    assert list(load(write_pickle, table).layout.columns) == ["arm"]
    assert load(write_pickle, table, observation_keys=["arm"]).layout.observation_shape == (3,)


def test_data_in_memory():
    assert_same_episodes(TrajectoryBuffer.load(FLAT))
    assert_same_episodes(TrajectoryBuffer.load(split(FLAT)))


def test_final_observations_are_not_invented(load):
    bare = changed(FLAT, next_observations=None)
    assert_same_episodes(load(write_hdf5, bare), finals=[False] * 5)
    one_more = np.concatenate([FLAT["observations"], OBSERVATIONS[-1][-1:]])
    assert_same_episodes(load(write_hdf5, bare | {"observations": one_more}), [False] * 4 + [True])
    mixed = [
        e | {"observations": OBSERVATIONS[i]} if i % 2 else e for i, e in enumerate(split(bare))
    ]
    assert_same_episodes(load(write_pickle, mixed), finals=[False, True, False, True, False])


@pytest.mark.parametrize(
    "marker", [{"episode_terminals": DONES}, {"episode_starts": np.roll(DONES, 1)}]
)
def test_episode_markers_win_over_repeated_terminals(load, marker):
    terminals = FLAT["terminals"].copy()
    terminals[1] = True
    assert_same_episodes(
        load(write_hdf5, changed(FLAT, timeouts=None, terminals=terminals, **marker))
    )


def test_d3rlpy_2_episodes(load):
    table = {"columns": [b"observations"], "num_episodes": 5, "version": b"2.1"}
    for i, episode in enumerate(split(FLAT)):
        table[f"observations_{i}"], table[f"actions_{i}"] = (
            episode["observations"],
            episode["actions"],
        )
        table[f"rewards_{i}"], table[f"terminated_{i}"] = episode["rewards"][:, None], TERMINATED[i]
    assert_same_episodes(load(write_hdf5, table), finals=[False] * 5)
    for i in range(5):
        table[f"observations_{i}_0"], table[f"observations_{i}_1"] = np.hsplit(
            table.pop(f"observations_{i}"), [1]
        )
    assert_equal(load(write_hdf5, table).episode(0).observations["1"], OBSERVATIONS[0][:-1, 1:])


@pytest.mark.parametrize(
    ("write", "nested"),
    [(write_hdf5, False), (write_npz, False), (write_npz, True), (write_pickle, True)],
)
def test_dict_observations(load, write, nested):
    parts = {"speed": FLAT["observations"][:, 2], "arm": FLAT["observations"][:, :2]}
    table = changed(FLAT, observations=None, next_observations=None)
    table |= (
        {"observations": parts} if nested else {f"observations/{k}": v for k, v in parts.items()}
    )
    batch = load(write, table).sample(20, 2, seed=0)
    assert_equal(batch, load(write, FLAT).sample(20, 2, seed=0))


@pytest.mark.parametrize("write", [write_hdf5, write_npz])
def test_episodes_of_one_length_may_be_rows(load, write):
    table = {
        "obs": np.zeros((2, 4, 3)),
        "actions": np.zeros((2, 4), int),
        "rewards": np.arange(8.0).reshape(2, 4),
    }
    for evidence in ({"dones": [[0, 0, 0, 1]] * 2}, {"obs": np.zeros((2, 5, 3))}):
        assert load(write, table | evidence).episodes.returns.tolist() == [6, 22]
    with pytest.raises(ValueError, match=r"rewards has shape \(2, 4\), so its rows could be"):
        load(write, table | {"dones": [[0] * 4, [1] * 4]})


def test_unmarked_time_limits(load):
    table = {"obs": np.zeros((2600, 1)), "actions": np.zeros(2600, int), "rewards": np.ones(2600)}
    table["terminals"] = np.arange(2600) == 99

    def lengths(table, **options):
        return load(write_npz, table, **options).episodes.lengths.tolist()

    for unmarked in (table, changed(table, terminals=None, timeouts=np.zeros(2600))):
        with pytest.raises(ValueError, match=r"has 2,[56]00 steps.*max_episode_steps"):
            lengths(unmarked)
    assert lengths(table, max_episode_steps=1000) == [100, 1000, 1000, 500]
    assert lengths(table, max_episode_steps=2500) == [100, 2500]
    assert lengths(table | {"timeouts": np.zeros(2600)}) == [100, 2500]
    assert lengths(changed(table, terminals=None, dones=table["terminals"])) == [100, 2500]
    assert lengths(table | {"obs": np.zeros((2600, 2, 2), np.uint8)}) == [100, 2500]  # as in Atari


def test_many_one_step_episodes(load):
    rows = np.arange(1000.0)
    table = {
        "obs": rows,
        "next_obs": -rows,
        "actions": rows / 7,
        "rewards": rows,
        "timeouts": np.ones(1000),
    }
    batch = load(write_hdf5, table).sample_transitions(100, normalize=False)
    assert_equal(batch.next_observations, -batch.observations)
    assert batch.truncated.all()


def test_whole_float_actions_need_a_choice(load):
    table = FLAT | {"actions": np.arange(STEPS) % 2.0}
    with pytest.raises(ValueError, match="discrete=True or discrete=False"):
        load(write_npz, table)
    assert load(write_npz, table, discrete=True).sample(2, 3).actions.shape == (2, 3)
    assert load(write_npz, table, discrete=False).sample(2, 3).actions.shape == (2, 3, 1)
    assert load(write_hdf5, table | {"discrete_action": True}).layout.discrete


def test_loading_part_of_a_file_is_asked_for(load):
    assert load(write_hdf5, FLAT, max_steps=8).episodes.lengths.tolist() == [3, 1, 4]
    assert load(write_hdf5, FLAT, capacity=100).capacity == 100
    for options in ({"capacity": 10}, {"max_episodes": 4}, {"max_steps": 2}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}="):
            load(write_hdf5, FLAT, **options)


def spoiled(name, row, value=np.nan):
    array = FLAT[name].astype(float)
    array[row] = value
    return FLAT | {name: array}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (spoiled("observations", 5), "observations of episode 2: step 1 has a NaN"),
        (
            changed(spoiled("observations", 5), timeouts=None),
            "observations of episode 2: step 1 has a NaN",
        ),
        (spoiled("next_observations", 7), "observations of episode 2: the final one has a NaN"),
        (
            changed(spoiled("next_observations", 7), timeouts=None),
            "observations of episode 2: the final one has a NaN",
        ),
        (changed(FLAT, actions=None) | {"actions/arm": FLAT["actions"]}, "actions must be one"),
        (spoiled("actions", 8, np.inf), "actions of episode 3: step 0 has an infinite"),
        (spoiled("rewards", 10), "rewards of episode 4: step 1 has a NaN"),
        (spoiled("terminals", 5), "terminals must be 0 or 1, but is nan at row 5, in episode 2"),
        (changed(FLAT, actions=FLAT["actions"][1:]), "actions has 10 rows, but rewards has 11"),
        (changed(FLAT, timeouts=DONES[1:]), "timeouts has 10 rows, but rewards has 11"),
        (changed(FLAT, observations=np.zeros((10, 3))), "observations has 10 rows, but rewards"),
        (changed(FLAT, observations=np.zeros((13, 3))), "13 rows, but 11 steps in 5 episodes"),
        (
            changed(FLAT, next_observations=np.zeros((11, 2))),
            r"next_observations has shape \(11, 2\)",
        ),
        (changed(FLAT, actions=None), "actions are missing.* There are: next_obs"),
        (changed(FLAT, rewards=1.0), "rewards must be an array"),
        (changed(FLAT, state=FLAT["observations"]), "'observations' and 'state' could both be"),
        (
            changed(FLAT, terminals=None, timeouts=None, next_observations=None),
            "nothing marks where",
        ),
        ({name: array[:0] for name, array in FLAT.items()}, "holds no steps"),
        ({name: np.arange(50.0) for name in ("obs", "next_obs", "action", "reward")}, "shuffled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("write", [write_hdf5, write_npz])
def test_a_wrong_flat_file_names_the_cause(load, write, table, message):
    with pytest.raises(ValueError, match=f"cannot load .*données 1.pkl: .*{message}"):
        load(write, table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.zeros((6, 3))}, "observations of episode 2 has 6 rows"),
        ({"actions": np.zeros((5, 2))}, "actions of episode 2 has 5 rows"),
        ({"terminals": np.zeros(3)}, "terminals of episode 2 has 3 rows"),
        ({"terminals": [0, 1, 0, 1]}, "terminals of episode 2 is set at step 1, but the episode"),
        ({"rewards": [0, 0, np.nan, 0]}, "rewards of episode 2: step 2 has a NaN"),
        ({"actions": None}, "actions of episode 2 are missing"),
    ],
)
def test_a_wrong_listed_episode_is_named(load, change, message):
    episodes = split(FLAT)
    episodes[2] = changed(episodes[2], **change)
    with pytest.raises(ValueError, match=message):
        load(write_pickle, episodes)
