"""What a dataset states about the environment that it came from."""

from dataclasses import dataclass, field
from typing import Any

from fastdt._util.plain_data import PlainData


@dataclass(frozen=True)
class Environment(PlainData):
    """A field is None or empty where the dataset does not say."""

    env_id: str | None = None
    env_options: dict[str, Any] = field(default_factory=dict)  # for `gymnasium.make`
    action_low: tuple[float | None, ...] = ()  # [action size], with None where there is no bound
    action_high: tuple[float | None, ...] = ()
    n_choices: int | None = None  # of a discrete action
