"""`fastdt.learn`"""

from typing import Any, Literal

from fastdt._util.plain_data import convert
from fastdt.training import her, loop, ppo, tdm, upside_down
from fastdt.training.launch import FilePath, launch
from fastdt.training.online_configs import OffPolicyConfig, PPOConfig, TDMConfig, UpsideDownConfig
from fastdt.training.settings import gather_settings, with_preset

Method = Literal["upside-down", "her", "tdm", "ppo"]

_METHODS: dict[Method, tuple[Any, Any]] = {
    "upside-down": (UpsideDownConfig, upside_down.prepare),
    "her": (OffPolicyConfig, her.prepare),
    "tdm": (TDMConfig, tdm.prepare),
    "ppo": (PPOConfig, ppo.prepare),
}


def learn(
    method: Method,
    out: FilePath,
    *,
    config: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> loop.Result:
    """Learns a policy in the environment `env`, from no data.

    The other arguments are those of `train`. docs/methods.md and docs/memory.md have the settings.
    """
    kind, prepare = _METHODS[convert("method", method, Method)]
    given = with_preset(kind, gather_settings(config, settings))
    return launch(lambda _: (kind, given), prepare, out, config, resume, overwrite)
