"""Which of EnvPool's tasks can be played, and with which options."""

import math
from collections.abc import Mapping
from typing import Any

from fastdt._util.extras import require
from fastdt._util.plain_data import convert, whole_number
from fastdt.engines import MAX_THREADS
from fastdt.envs.assumptions import SAME_STEP_RESET, SEVERAL_AGENTS, refusal
from fastdt.envs.trial import check_in_subprocess

_SET_BY_ADAPTER = ("num_envs", "batch_size", "seed", "env_seed")
# These say how the pool runs, and not what the task is.
_POOL_OPTIONS = (
    "num_threads",
    "thread_affinity_offset",
    "gym_reset_return_info",
    "max_num_players",
)
_AGENT_COUNTS = ("max_num_players", "num_players", "num_agents", "n_agents")
# EnvPool accepts 0 and less for these, and then crashes the process or plays nonsense.
_COUNTS = (
    *("max_episode_steps", "max_num_players", "frame_skip", "stack_num", "noop_max"),
    *("img_height", "img_width"),
)
# The defaults of EnvPool 1.2.7 that 1.4.0 changed. They hold under every release, so that a policy
# or a run that stores no value for one still meets the environment that it was trained in.
_FIXED_DEFAULTS: dict[str, dict[str, Any]] = {
    "Ant-v4": {"post_constraint": False},
    "Humanoid-v4": {"post_constraint": False},
    "HumanoidStandup-v4": {"post_constraint": False},
    "LaneKeeping-v0": {"duration": 20},
    "lane-keeping-v0": {"duration": 20},
    "TwoWay-v0": {"duration": 15},
    "two-way-v0": {"duration": 15},
    "CVRP-v1": {"cvrp_max_capacity": 20},
    "Jumanji/CVRP-v1": {"cvrp_max_capacity": 20},
    "JumperMemory-v0": {"max_episode_steps": 1000},
}


def in_envpool(env_id: str) -> bool:
    """Needs EnvPool: falling back to Gymnasium's task of the same id could change the task."""
    if env_id.startswith("fastdt/") or ":" in env_id:
        return False
    require("envpool", extra="envs")
    import envpool

    return env_id in envpool.list_all_envs()


def options_used(env_id: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """What a policy stores: `options`, and for an EnvPool task its other numbers and switches.

    Defaults that are text name files of the installed EnvPool, so they are left out.
    """
    if env_id is None or not in_envpool(env_id):
        return dict(options)
    defaults = _installed_defaults(env_id) | _FIXED_DEFAULTS.get(env_id, {})
    return {
        name: value
        for name, value in defaults.items()
        if isinstance(value, int | float) and math.isfinite(value)
        if name not in (*_SET_BY_ADAPTER, *_POOL_OPTIONS) and "render" not in name
    } | dict(options)


def checked_options(env_id: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What to give EnvPool: the options that differ from its defaults. None unsets an option."""
    defaults = _installed_defaults(env_id) | {"render_mode": ""}
    given = {name: value for name, value in options.items() if value is not None}
    known = [name for name in defaults if name not in _SET_BY_ADAPTER]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"{env_id} has no option {' or '.join(map(repr, unknown))} (NAME=null leaves out one "
            f"that a policy stored under another EnvPool); it has {', '.join(known)}. "
            f"If Gymnasium has this task too, gymnasium:{env_id} names its version"
        )
    changed = {
        name: _checked(name, value, type(defaults[name]))
        for name, value in (_FIXED_DEFAULTS.get(env_id, {}) | given).items()
        if type(value) is not type(defaults[name]) or value != defaults[name]
    }
    config: dict[str, Any] = defaults | changed
    if any(config.get(name, 1) > 1 for name in _AGENT_COUNTS):
        raise refusal(env_id, SEVERAL_AGENTS)
    if config.get("auto_reset"):
        raise refusal(env_id, SAME_STEP_RESET)
    # The subprocess takes a second, so it is skipped for options that cannot crash EnvPool.
    safe = (*_COUNTS, "num_threads", "render_mode")
    if any(name not in safe and not isinstance(x, bool | float) for name, x in changed.items()):
        check_in_subprocess(env_id, changed)
    return changed


def _installed_defaults(env_id: str) -> dict[str, Any]:
    import envpool

    return envpool.make_spec(env_id).config._asdict()


def _checked(name: str, value: Any, kind: type) -> Any:
    label = f"the option {name}"
    if name == "num_threads":
        return whole_number(label, value, 0, MAX_THREADS)
    if kind is int:
        return whole_number(label, value, 1 if name in _COUNTS else -(2**31), 2**31 - 1)
    if kind is float and value in (-math.inf, math.inf):  # a bound that never applies
        return value
    return convert(label, value, kind) if kind in (bool, str, float) else value
