"""fastdt.h through ctypes, so that a test can give C and Python the same calls."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum

import numpy as np

from support.builds import configured, make

Status = IntEnum(
    "Status",
    "OK INVALID_ARGUMENT CANNOT_READ BAD_FILE OUT_OF_MEMORY BUSY CANNOT_SWAP SYSTEM_ERROR",
    start=0,
)
NOT_GIVEN = -1e300
OBS_TYPES = {"float32": 0, "float64": 1, "uint8": 2}
DROPPED = 3


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Options = struct(
    **dict.fromkeys(["num_envs", "threads", "precision", "sampling"], c_int),
    manual_prefill=c_bool,
    busy_wait=c_bool,
    has_seed=c_bool,
    seed=c_uint64,
    deadline=c_double,
    memory_limit=c_size_t,
)
Space = struct(
    name=c_char_p,
    kind=c_int,
    rank=c_int,
    shape=POINTER(c_int),
    offset=c_size_t,
    size=c_size_t,
    choices=POINTER(c_int),
    start=POINTER(c_int),
)
Info = struct(
    num_envs=c_int,
    n_obs=c_size_t,
    n_action=c_size_t,
    n_choices=c_int,
    obs_rank=c_int,
    obs_shape=POINTER(c_int),
    kernels=c_char_p,
    n_obs_spaces=c_int,
    obs_spaces=POINTER(Space),
    action_space=POINTER(Space),
)
Inputs = struct(
    obs=c_void_p,
    n_obs=c_size_t,
    obs_type=c_int,
    **dict.fromkeys(["rewards", "executed", "first", "env_ids"], c_void_p),
    n_env_ids=c_size_t,
    action_mask=c_void_p,
)
Episode = struct(timestep=c_int64, return_to_go=c_double, target_return=c_double)
Health = struct(
    steps=c_uint64,
    **{f"latency_{name}": c_double for name in ("p50", "p99", "p999", "max")},
    **dict.fromkeys(
        ["deadline_misses", "late_prefills", "dropped_frames", "out_of_range", "swaps"], c_uint64
    ),
)


class Failure(Exception):
    def __str__(self):
        return f"{self.args[0].name}: {self.args[1]}"


@functools.cache
def library():
    make(folder := configured("release"), "fastdt")
    result = ctypes.CDLL(folder / "libfastdt.so")
    for name in ("last_error", "version", "obs_name", "action_name"):
        getattr(result, f"fastdt_{name}").restype = c_char_p
    result.fastdt_get_info.restype, result.fastdt_free.restype = POINTER(Info), None
    return result


def as_argument(value):
    if isinstance(value, np.ndarray):
        return value.ctypes
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    if hasattr(value, "__fspath__"):
        return bytes(value)
    return {int: c_size_t, float: c_double}.get(type(value), lambda same: same)(value)


def call(name, *arguments):
    """A status other than OK raises a Failure."""
    result = getattr(library(), f"fastdt_{name}")(*map(as_argument, arguments))
    if isinstance(result, int) and result:
        raise Failure(Status(result), call("last_error").decode())
    return result


def array(values, dtype):
    return None if values is None else np.ascontiguousarray(values, dtype)


class CPolicy:
    """With the methods of a batched fastdt.Policy."""

    def __init__(self, file, **options):
        self.handle = c_void_p()
        call("load", file, Options(**options), ctypes.byref(self.handle))
        self.info = self.call("get_info").contents

    def __del__(self):
        self.call("free")

    def call(self, name, *arguments):
        return call(name, self.handle, *arguments)

    def act(self, obs, reward=None, *, executed=None, first=None, env_ids=None, action_mask=None):
        arrays = {
            "action_mask": array(action_mask, bool),
            "obs": obs,
            "rewards": array(reward, float),
            "executed": array(executed, np.float32),
            "first": array(first, bool),
            "env_ids": array(env_ids, np.int64),
        }
        inputs = Inputs(**{name: x.ctypes.data for name, x in arrays.items() if x is not None})
        inputs.obs_type, inputs.n_obs = (
            (DROPPED, 0) if obs is None else (OBS_TYPES[obs.dtype.name], obs.size)
        )
        inputs.n_env_ids = 0 if env_ids is None else len(env_ids)
        actions = np.empty((inputs.n_env_ids or self.info.num_envs, self.info.n_action), np.float32)
        self.call("act_batch", inputs, actions, actions.size)
        space = self.info.action_space[0]
        return actions.reshape(-1, *space.shape[: space.rank])

    def act_without_obs(self, *arguments, **options):
        return self.act(None, *arguments, **options)

    def reset(self, target_return=None, *, horizon=None, env_ids=None):
        rows = array(env_ids, np.int64), 0 if env_ids is None else len(env_ids)
        self.call("reset_batch", *rows, array(target_return, float), array(horizon, np.int32))

    def prepare(self):
        self.call("prefill")

    def swap(self, file):
        self.call("swap", file)

    def health(self):
        self.call("get_health", health := Health())
        return health

    def episode(self, env_id=0):
        self.call("get_episode", c_int(env_id), episode := Episode())
        return episode
