"""Each function of fastdt.h does what fastdt.Policy does, and fails as the header says."""

import ctypes
import json
import sys
import threading
import tomllib
from contextlib import suppress
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from fastdt import Policy
from fastdt.engines import Precision
from fastdt.latency import synthetic_inputs
from support.builds import ROOT, run
from tests.episodes import MEMORY_VARIANTS, SMALL, VARIANTS, assert_close, random_checkpoint
from tests.native.library import (
    NOT_GIVEN,
    CPolicy,
    Episode,
    Failure,
    Health,
    Inputs,
    Options,
    Status,
    call,
    library,
)
from tests.spaces import ACTIONS, ROBOT, checkpoint_for

GAUSSIAN = replace(SMALL, head="gaussian", reward_head=True)
OBS = np.linspace(-1, 1, 5, dtype=np.float32)[None]
NAMES = ["hip", "knee", "ankle", "größe", "tilt"]
PRECISIONS = ["float32", "bfloat16", "int16", "int8"]


@pytest.fixture
def save(tmp_path):
    def save(spec=GAUSSIAN, seed=0, **acting):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.fastdt"
        return Policy(random_checkpoint(spec, seed, **acting)).save(file)

    return save


def refused(status, message=""):
    return pytest.raises(Failure, match=f"^{status.name}: .*{message}")


def assert_same_steps(ours, theirs, n_steps=12):
    rng = np.random.default_rng(0)
    for _ in range(n_steps):
        obs = rng.normal(size=(ours.info.num_envs, ours.info.n_obs))
        assert_close(ours.act(obs, obs[:, 0]), theirs.act(obs, obs[:, 0]), 1e-5)


@pytest.mark.parametrize("head", ["gaussian", "categorical"])
@pytest.mark.parametrize("manual", [False, True])
def test_any_sequence_of_calls_gives_pythons_actions(save, head, manual):
    spec = replace(GAUSSIAN, head=head, state_shape=(6,))
    files = [save(spec, seed, horizon=7) for seed in range(2)]
    options = {"num_envs": 4, "threads": 2, "seed": 2**63 + 5}
    ours = CPolicy(files[0], **options, has_seed=True, sampling=2, manual_prefill=manual)
    theirs = Policy.load(files[0], **options, sample=True, background=not manual)
    rng = np.random.default_rng(0)

    def both(method, *arguments, **options):
        return [getattr(each, method)(*arguments, **options) for each in (ours, theirs)]

    def maybe(value):
        return value if rng.random() < 0.5 else None

    both("act", np.zeros((4, 5)))
    for step in range(1, 200):
        env_ids = maybe(rng.permutation(4)[: rng.integers(1, 5)])
        n = 4 if env_ids is None else len(env_ids)
        executed = rng.integers(3, size=n) if head == "categorical" else rng.random((n, 3), "f4")
        given = {"reward": maybe(rng.normal(size=n)), "executed": maybe(executed)}
        if step % 13 == 0:
            targets, horizons = maybe(rng.uniform(0, 50, n)), maybe(rng.integers(1, 9, n))
            both("reset", targets, horizon=horizons, env_ids=env_ids)
        obs = rng.uniform(0, 4, (n, 5)).astype(rng.choice(["float32", "float64", "uint8"]))
        first = maybe(rng.random(n) < 0.1)
        assert_close(*both("act", obs, first=first, env_ids=env_ids, **given), 1e-5)
        if step % 7 == 0:
            assert_close(*both("act_without_obs", env_ids=env_ids, **given), 1e-5)
        if step % 3 == 0:
            both("prepare")
        if step % 30 == 0:
            both("swap", files[step // 30 % 2])
        assert [ours.episode(env).timestep for env in range(4)] == theirs.timestep.tolist()
        assert_close([ours.episode(env).return_to_go for env in range(4)], theirs.return_to_go)

    counts = ["steps", "dropped_frames", "swaps", *["late_prefills"] * manual]
    for name in counts:
        assert getattr(ours.health(), name) == getattr(theirs.health(), name) > 0


def test_the_short_forms(save):
    ours, theirs = CPolicy(file := save()), Policy.load(file)
    action = np.empty(3, np.float32)
    for target in (12.0, None):
        ours.call("reset", target or NOT_GIVEN)
        theirs.reset(target)
        assert ours.episode().target_return == ours.episode().return_to_go == 12
        for reward in (None, 1.5, None, 2.0):
            ours.call("act", OBS, 5, reward or NOT_GIVEN, action, 3)
            assert_close(action, theirs.act(OBS[0], reward), 1e-5)
            ours.call("act_without_obs", reward or NOT_GIVEN, action, 3)
            assert_close(action, theirs.act_without_obs(reward), 1e-5)


@pytest.mark.parametrize("precision", [name for name in get_args(Precision) if name != "float16"])
def test_precision(save, precision):
    file = save(VARIANTS["wide"])
    ours = CPolicy(file, precision=PRECISIONS.index(precision))
    assert_same_steps(ours, Policy.load(file, num_envs=1, precision=precision))


def test_seeds_and_sampling(save):
    file = save(sample=True)
    assert not np.array_equal(CPolicy(file).act(OBS), CPolicy(file).act(OBS))
    assert_same_steps(CPolicy(file, sampling=1), Policy.load(file, num_envs=1, sample=False))
    (reseeded := CPolicy(file)).call("seed", 7)
    assert_same_steps(reseeded, Policy.load(file, num_envs=1, seed=7))


@pytest.mark.parametrize("offset", [0, 1])
def test_files_in_memory_need_no_alignment_and_are_not_kept(save, offset):
    first, second = save(), save(seed=1)
    ours, theirs = CPolicy(second), Policy.load(first, num_envs=1)
    data, newer = (
        np.frombuffer(bytearray(offset) + file.read_bytes(), np.uint8)[offset:]
        for file in (first, second)
    )
    ours.call("free")
    call("load_memory", data, data.size, None, ctypes.byref(ours.handle))
    ours.info = ours.call("get_info").contents
    data[:] = 0
    assert_same_steps(ours, theirs)
    ours.call("swap_memory", newer, newer.size)
    newer[:] = 0
    theirs.swap(second)
    assert_same_steps(ours, theirs)


def test_shapes_and_names(save):
    file = save(VARIANTS["kzl_atari"])
    info = (policy := CPolicy(file, num_envs=2)).info
    assert (info.num_envs, info.n_obs, info.n_action, info.n_choices) == (2, 4 * 84 * 84, 1, 3)
    assert info.obs_shape[: info.obs_rank] == [4, 84, 84]
    assert info.kernels.decode() == Policy.load(file).kernels
    assert policy.call("obs_name", 85) == b"obs[0, 1, 1]"

    policy = CPolicy(save(observation_names=NAMES, action_names=["x", "y", "z"]))
    assert [policy.call("obs_name", i).decode() for i in range(5)] == NAMES
    assert [policy.call("action_name", i) for i in range(4)] == [b"x", b"y", b"z", None]
    assert policy.call("obs_name", 5) is None
    policy = CPolicy(save(observation_keys=[{"name": "arm", "shape": [5]}]))
    assert policy.call("obs_name", 1) == b"obs['arm'][1]"
    assert policy.call("action_name", 1) == b"action[1]"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert call("version").decode() == project["version"]


def test_health(save):
    policy = CPolicy(save(data_low=[-1] * 5, data_high=[1] * 5), deadline=1e-9)
    for scale in ([1, 1, 1, 1, 1], [1e6, 1, 1, 1, 1], [1e6, 1, 1, 1, 1e6]):
        policy.act(OBS * scale)
    health, counts = policy.health(), np.empty(5, np.uint64)
    assert (health.steps, health.deadline_misses, health.out_of_range) == (3, 3, 2)
    assert 0 < health.latency_p50 <= health.latency_p99 <= health.latency_p999
    assert health.latency_p999 <= 1.032 * health.latency_max
    policy.call("get_out_of_range", counts, 5)
    assert counts.tolist() == [2, 0, 0, 0, 1]
    policy.call("clear_health")
    policy.call("get_out_of_range", counts, 5)
    assert not any(bytes(policy.health())) and not counts.any()


def test_a_refused_call_changes_nothing(save, tmp_path):
    file, action = save(observation_names=NAMES), np.empty((2, 3), np.float32)
    ours, theirs = CPolicy(file, num_envs=2), Policy.load(file, num_envs=2)
    assert_same_steps(ours, theirs)
    obs = np.tile(OBS, (2, 1))
    mistakes = {
        "knee": lambda: ours.act(obs * [1, np.nan, 1, 1, 1]),
        "n_obs is 5, expected 10": lambda: ours.act(OBS),
        "reward": lambda: ours.act(obs, [0, np.inf]),
        "executed": lambda: ours.act(obs, executed=action * np.nan),
        "env_ids": lambda: ours.act(obs, env_ids=[0, 2]),
        "env": lambda: ours.act(obs, env_ids=[1, 1]),
        "n_env_ids": lambda: ours.reset(env_ids=[0, 1, 0]),
        "target": lambda: ours.reset([1, np.nan]),
        "horizon": lambda: ours.reset(horizon=[1, 1]),
        "fastdt_act_batch": lambda: ours.call("act", OBS, 5, 0.0, action, 3),
        "obs_type": lambda: ours.call("act_batch", Inputs(obs_type=-1), action, 6),
        "is 5, expected 6": lambda: ours.call("act_batch", Inputs(obs_type=3), action, 5),
        "environment": lambda: ours.episode(2),
        "n_obs is 4": lambda: ours.call("get_out_of_range", np.empty(4, np.uint64), 4),
    }
    for message, mistake in mistakes.items():
        with refused(Status.INVALID_ARGUMENT, message):
            mistake()
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
    for status, other in [
        (Status.CANNOT_READ, tmp_path / "missing"),
        (Status.BAD_FILE, tmp_path / "cut"),
        (Status.CANNOT_SWAP, save(replace(SMALL, n_actions=2))),
        (Status.CANNOT_SWAP, save(MEMORY_VARIANTS["lstm"])),
    ]:
        with refused(status):
            ours.swap(other)
    assert_same_steps(ours, theirs)


def test_a_failed_load_says_why_and_gives_no_policy(save, tmp_path):
    file, invalid = save(SMALL), Status.INVALID_ARGUMENT
    for status, message, path, options in [
        (Status.CANNOT_READ, "missing: No such file", tmp_path / "missing", {}),
        (Status.CANNOT_READ, "fastdt convert", tmp_path, {}),
        (Status.BAD_FILE, "fastdt convert", ROOT / "fastdt/bundled/hopper.safetensors", {}),
        (Status.OUT_OF_MEMORY, "memory_limit", file, {"memory_limit": 1000}),
        (Status.OUT_OF_MEMORY, "memory_limit", file, {"memory_limit": 10**7, "num_envs": 10**5}),
        (invalid, "num_envs", file, {"num_envs": -1}),
        (invalid, "threads", file, {"threads": -1}),
        (invalid, "precision", file, {"precision": 4}),
        (invalid, "sampling", file, {"sampling": -1}),
        (invalid, "distribution", file, {"sampling": 2}),
        (invalid, "deadline", file, {"deadline": np.nan}),
    ]:
        handle = ctypes.c_void_p(1)
        with refused(status, message):
            call("load", path, Options(**options), ctypes.byref(handle))
        assert not handle


def test_a_missing_target_is_asked_for(save):
    policy = CPolicy(save(target_return=None))
    assert np.isnan(policy.episode().target_return)
    with refused(Status.INVALID_ARGUMENT, "target"):
        policy.act(OBS)


def test_each_null_pointer_is_refused(save):
    policy = CPolicy(file := save())
    data, action = np.fromfile(file, np.uint8), np.empty(3, np.float32)
    handle, result = policy.handle, ctypes.byref(ctypes.c_void_p())
    calls = {
        "load": [file, None, result],
        "load_memory": [data, data.size, None, result],
        "reset": [handle, 1.0],
        "act": [handle, OBS, 5, 0.0, action, 3],
        "act_without_obs": [handle, 0.0, action, 3],
        "act_batch": [handle, Inputs(OBS.ctypes.data, 5), action, 3],
        "reset_batch": [handle, np.zeros(1, np.int64), 1, None, None],
        "prefill": [handle],
        "seed": [handle, 0],
        "get_episode": [handle, 0, Episode()],
        "get_health": [handle, Health()],
        "get_out_of_range": [handle, np.empty(5, np.uint64), 5],
        "clear_health": [handle],
        "swap": [handle, file],
        "swap_memory": [handle, data, data.size],
    }
    for name, arguments in calls.items():
        for i, argument in enumerate(arguments):
            if not isinstance(argument, int | float | None):
                with refused(Status.INVALID_ARGUMENT, "is NULL"):
                    call(name, *arguments[:i], None, *arguments[i + 1 :])
    assert not call("get_info", None)
    assert call("obs_name", None, 0) is call("action_name", None, 0) is call("free", None) is None


def test_a_second_acting_thread_is_refused_and_has_its_own_message(save):
    policy, failures = CPolicy(save(VARIANTS["wide"])), []
    with suppress(Failure):
        call("prefill", None)

    def act():
        for _ in range(100_000):
            if failures:
                return
            try:
                policy.act(OBS)
            except Failure as failure:
                failures.append(failure.args[0])

    threads = [threading.Thread(target=act) for _ in range(2)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert set(failures) == {Status.BUSY}
    assert call("last_error") == b"policy is NULL"


def test_a_thread_that_cannot_start_is_a_system_error(save):
    script = """
import ctypes, sys
libc, fastdt = ctypes.CDLL(None), ctypes.CDLL(sys.argv[1])
attributes = ctypes.create_string_buffer(256)
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2**60))  # beyond the address space
libc.pthread_setattr_default_np(attributes)
print(fastdt.fastdt_load(sys.argv[2].encode(), None, ctypes.byref(ctypes.c_void_p())))
"""
    assert int(run(sys.executable, "-c", script, library()._name, save())) == Status.SYSTEM_ERROR


def test_the_stored_program_file_keeps_opening():
    file = ROOT / "tests" / "stored" / "program_v1.fastdt"
    recorded, policy = json.loads(file.with_suffix(".json").read_text()), CPolicy(file)
    steps = zip(recorded["observations"], [0, *recorded["rewards"]], strict=False)
    actions = [policy.act(np.float32([obs]), [reward]) for obs, reward in steps]
    assert_close(np.reshape(actions, (-1, 3)), recorded["actions"])


def test_spaces_are_described_and_give_pythons_actions(tmp_path):
    checkpoint = checkpoint_for(ROBOT, ACTIONS["multi_discrete"])
    theirs = Policy(checkpoint, num_envs=2)
    ours = CPolicy(theirs.save(tmp_path / "robot.fastdt"), num_envs=2)
    info, inputs, executed = ours.info, synthetic_inputs(checkpoint, 2), None
    parts, action = info.obs_spaces[: info.n_obs_spaces], info.action_space[0]
    assert [(x.name.decode(), x.kind, x.shape[: x.rank], x.offset) for x in parts] == [
        ("arm/gripper", 3, [2], 0),
        ("arm/joints", 0, [3], 2),
        ("front", 1, [12, 10, 3], 5),
        ("mode", 2, [], 365),
        ("wrist", 1, [2, 9, 9], 366),
    ]
    assert (action.choices[:3], action.start[:3], info.n_choices) == ([3, 4, 5], [0, -2, 7], 12)
    for step in range(12):
        (obs, reward), flat = next(inputs), np.empty((2, info.n_obs), np.float32)
        for x in parts:
            flat[:, x.offset : x.offset + x.size] = obs[x.name.decode()].reshape(2, -1)
        given = {"executed": executed, "action_mask": np.arange(24).reshape(2, 12) % 3 != step % 3}
        actions, executed = ours.act(flat, reward, **given), theirs.act(obs, reward, **given)
        assert_close(actions, executed, 0)
    with refused(Status.INVALID_ARGUMENT, "leaves no choice"):
        ours.act(flat, action_mask=np.zeros((2, 12)))
