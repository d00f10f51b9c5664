"""The files of robomimic, imitation and Tianshou, and those that `torch.save` writes."""

import json
import os

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_equal

from fastdt.data import TrajectoryBuffer
from support.robot_files import pickle_objects, pickle_tianshou, write_nested_hdf5
from tests.data.test_tables import (
    DONES,
    ENDS,
    FLAT,
    LENGTHS,
    OBSERVATIONS,
    STEPS,
    TERMINATED,
    assert_same_episodes,
    changed,
    split,
    write_npz,
)
from tests.data.test_unsafe_files import Call

load = TrajectoryBuffer.load
NUMBERS = [1, 2, 9, 10, 11]  # robosuite counts from 1, and HDF5 lists demo_10 before demo_2
CAMERAS = [np.random.default_rng(n).integers(256, size=(n + 1, 6, 8, 3)) for n in LENGTHS]


def robomimic(**changes):
    demos = {}
    for number, steps, camera in zip(NUMBERS, split(FLAT), CAMERAS, strict=True):
        camera = camera.astype(np.uint8)
        demo = {
            "obs": {"arm": steps["observations"], "wrist_image": camera[:-1]},
            "next_obs": {"arm": steps["next_observations"], "wrist_image": camera[1:]},
            "states": np.zeros((len(camera) - 1, 9)),
            "actions": steps["actions"],
            "actions_abs": 2 * steps["actions"],
            "rewards": steps["rewards"],
            "dones": steps["terminals"].astype(int),
            "success": number > 5,  # an attribute, as Isaac Lab writes it
        }
        demos[f"demo_{number}"] = changed(demo, **changes)
    masks = {"valid": np.array([b"demo_10", b"demo_9"]), "stale": np.array([b"demo_3"])}
    return {"data": demos, "mask": masks}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data"


def test_robomimic_demonstrations_in_order(file):
    buffer = load(write_nested_hdf5(file, robomimic()))
    assert buffer.episodes.terminated.tolist() == TERMINATED
    for i, steps in enumerate(split(FLAT)):
        observations = {"arm": OBSERVATIONS[i], "wrist_image": CAMERAS[i]}
        assert_equal(buffer.episode(i)[:3], (observations, steps["actions"], steps["rewards"]))
    assert buffer.episode(0).observations["wrist_image"].dtype == np.uint8


def test_robomimic_choices(file):
    write_nested_hdf5(file, robomimic())
    buffer = load(file, filter_key="valid", observations="a*", actions="actions_abs")
    assert buffer.episodes.lengths.tolist() == [4, 1]
    assert_equal(buffer.episode(0)[:2], ({"arm": OBSERVATIONS[2]}, 2 * split(FLAT)[2]["actions"]))


def test_robomimic_without_rewards_or_observations(file):
    write_nested_hdf5(file, robomimic(rewards=None, dones=None, obs=None, next_obs=None))
    assert not (buffer := load(file)).has_rewards and buffer.layout.observation_shape == (9,)
    assert load(file, success="success").episodes.returns.tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"filter_key": "train"}, "no filter key 'train'. There are: stale, valid"),
        ({}, {"filter_key": "stale"}, "lists demo_3, which is missing"),
        ({}, {"observations": "eef"}, "matches nothing. There are: arm, wrist_image"),
        ({}, {"actions": "actions*"}, "must be one array"),
        ({}, {"episode": "demo"}, "episode= does not apply to a robomimic dataset"),
        ({"obs": None}, {"observations": "arm"}, "the group obs, which demo_1 lacks"),
        ({"next_obs": {"arm": np.ones((9, 3))}}, {}, "next_observations.* has 9 rows"),
    ],
)
def test_robomimic_mistakes(file, changes, options, message):
    with pytest.raises(ValueError, match=message):
        load(write_nested_hdf5(file, robomimic(**changes)), **options)


@pytest.mark.parametrize("size", [512, 4096])
@pytest.mark.parametrize("header", [b"MATLAB 7.3", b"version 2", b"PK", b"PAR1"])
def test_hdf5_after_a_user_block(file, size, header):
    with write_nested_hdf5(file, FLAT, userblock_size=size).open("r+b") as stream:
        stream.write(header)
    assert_same_episodes(load(file))


IMITATION = {
    "obs": np.concatenate(OBSERVATIONS),
    "acts": FLAT["actions"],
    "rews": FLAT["rewards"],
    "infos": np.array([{"is_success": done} for done in FLAT["terminals"]]),
    "indices": ENDS[:-1],
    "terminal": np.array(TERMINATED),
}


def test_imitation(file):
    write_npz(file, IMITATION)
    assert_same_episodes(load(file))
    assert load(file, success="infos/is_success").episodes.returns.tolist() == TERMINATED
    write_npz(file, changed(IMITATION, rews=None))
    assert not load(file).has_rewards
    one = {name: IMITATION[name][:3] for name in ("acts", "rews")}
    write_npz(file, one | {"obs": OBSERVATIONS[0], "indices": [], "terminal": [True]})
    assert load(file).episodes.lengths.tolist() == [3]


@pytest.mark.parametrize("indices", [[3, 3, 8, 9], [0, 4, 8, 9], [3, 4, 8, 11], [3, 4, 8, 9.5]])
def test_imitation_with_wrong_indices(indices):
    with pytest.raises(ValueError, match="indices must be whole numbers that rise from 1 to 10"):
        load(IMITATION | {"indices": np.array(indices)})


def test_a_flat_table_with_imitations_names():
    table = changed(FLAT, observations=None, actions=None, terminals=None)
    names = {"obs": FLAT["observations"], "acts": FLAT["actions"], "terminal": FLAT["terminals"]}
    assert_same_episodes(load(table | names | {"indices": np.arange(STEPS)}))


def test_imitations_pickled_trajectories(file):
    trajectories = [
        {"obs": obs, "acts": x["actions"], "rews": x["rewards"], "infos": None, "terminal": ended}
        for obs, x, ended in zip(OBSERVATIONS, split(FLAT), TERMINATED, strict=True)
    ]
    pickle_objects(file, "imitation.data.types.TrajectoryWithRew", trajectories)
    assert_same_episodes(load(file))


BATCH = {
    "obs": FLAT["observations"],
    "obs_next": FLAT["next_observations"],
    "act": FLAT["actions"],
    "rew": FLAT["rewards"],
    "terminated": FLAT["terminals"],
    "truncated": FLAT["timeouts"],
    "done": DONES,
}
# Each row's step, or -1 where nothing was written, and the attributes that say so.
RINGS = {
    "part full": ([*range(11), -1, -1], {"_size": 11, "_insertion_idx": 11}),
    "wrapped": ([*range(6, 11), *range(6)], {"_size": 11, "_index": 5}),
    "vector": (
        [2, 3, 0, 1, -1, -1, *range(4, 11), -1],
        {"_offset": [0, 4, 6], "_lengths": [4, 0, 7], "last_index": [1, 4, 12]},
    ),
}


def tianshou(ring="part full", batch=BATCH, **attributes):
    rows, fields = RINGS[ring]

    def stored(value):
        return {key: stored(x) for key, x in value.items()} if type(value) is dict else value[rows]

    fields = {name: np.array(x) if isinstance(x, list) else x for name, x in fields.items()}
    return {"_meta": stored(batch) | {"policy": {}}, "maxsize": len(rows)} | fields | attributes


@pytest.fixture(params=[pickle_tianshou, write_nested_hdf5])
def load_buffer(request, file):
    return lambda attributes, **options: load(request.param(file, attributes), **options)


@pytest.mark.parametrize("ring", RINGS)
def test_tianshou_rings_are_read_oldest_first(load_buffer, ring):
    assert_same_episodes(load_buffer(tianshou(ring)))
    assert_same_episodes(load_buffer(tianshou(ring, BATCH | {"obs_next": {}})), [False] * 5)


def test_tianshou_before_gymnasium(load_buffer):
    info = {"TimeLimit.truncated": FLAT["timeouts"]}
    old = changed(BATCH, terminated=None, truncated=None, info=info)
    assert_same_episodes(load_buffer(tianshou("vector", old)))


def test_a_tianshou_collector_that_was_reset(load_buffer):
    unflagged = BATCH | {"truncated": np.zeros(STEPS, bool), "done": FLAT["terminals"]}
    assert_same_episodes(load_buffer(tianshou("wrapped", unflagged)))


def test_tianshou_dicts_with_text(load_buffer):
    obs = {"arm": BATCH["obs"], "mission": np.full(STEPS, "go", object)}
    batch = BATCH | {"obs": obs, "obs_next": obs | {"arm": BATCH["obs_next"]}}
    buffer = load_buffer(tianshou("wrapped", batch), observation_keys=["arm"])
    assert_equal(buffer.episode(2).observations, {"arm": OBSERVATIONS[2]})


def test_tianshous_single_frames_are_stacked_again(load_buffer):
    frames = np.arange(STEPS, dtype=np.uint8)[:, None, None].repeat(5, 1).repeat(5, 2)
    batch = BATCH | {"obs": frames, "obs_next": {}}
    buffer = load_buffer(tianshou("wrapped", batch, stack_num=4, _save_only_last_obs=True))
    stacks = [[4, 4, 4, 4], [4, 4, 4, 5], [4, 4, 5, 6], [4, 5, 6, 7]]
    assert buffer.episode(2).observations[..., 0, 0].tolist() == stacks


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"_size": 0}, "no steps"), ({"_meta": {}}, "no steps"), ({"_size": 14}, "do not fit in 13")],
)
def test_a_wrong_tianshou_buffer(load_buffer, changes, message):
    with pytest.raises(ValueError, match=message):
        load_buffer(tianshou(**changes))


def test_no_code_in_these_files_is_run(file, tmp_path):
    trap = Call(os.mkdir, str(tmp_path / "ran"))
    assert_same_episodes(load(pickle_tianshou(file, tianshou(reward_fn=trap))))
    batch = BATCH | {"info": {"hook": np.array([trap] * STEPS)}}
    assert_same_episodes(load(write_nested_hdf5(file, tianshou(batch=batch))))
    torch.save(FLAT | {"hook": trap}, file)
    with pytest.raises(ValueError, match=r"needs posix\.mkdir"):
        load(file)
    assert not (tmp_path / "ran").exists()


TENSORS = {name: torch.from_numpy(array) for name, array in FLAT.items()}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("content", [TENSORS, FLAT, {"episodes": split(TENSORS)}])
def test_torch_save(tmp_path, fastdt, zipped, content):
    torch.save(content, file := tmp_path / "data.pt", _use_new_zipfile_serialization=zipped)
    assert_same_episodes(load(file))
    assert json.loads(fastdt("inspect", file, "--json"))["episodes"] == 5


def test_tensors_that_numpy_has_no_type_for(file):
    rewards = torch.arange(STEPS, dtype=torch.bfloat16).requires_grad_()
    torch.save(TENSORS | {"rewards": rewards, "graph": torch.eye(2).to_sparse()}, file)
    assert load(file).episode(2).rewards.tolist() == [4, 5, 6, 7]


def test_a_view_that_claims_terabytes(file):
    torch.save(TENSORS | {"observations": torch.zeros(1).expand(STEPS, 10**12)}, file)
    with pytest.raises(ValueError, match="GB of memory"):
        load(file)


@pytest.mark.parametrize("option", [{"observations": "obs"}, {"filter_key": "train"}])
def test_an_option_that_would_change_nothing_is_refused(file, option):
    with h5py.File(file, "w") as stored:
        stored.update(FLAT)
    for source in (FLAT, file):
        with pytest.raises(ValueError, match=f"{next(iter(option))}= does not apply"):
            load(source, **option)
