"""What a dataset states about the environment that it came from."""

from dataclasses import dataclass, field
from typing import Any

from fastdt._util.plain_data import PlainData
from fastdt.spec import Space


@dataclass(frozen=True)
class Environment(PlainData):
    """A field is None or empty where the dataset does not say."""

    env_id: str | None = None
    env_options: dict[str, Any] = field(default_factory=dict)  # for `gymnasium.make`
    action_low: tuple[float | None, ...] = ()  # [action size], with None where there is no bound
    action_high: tuple[float | None, ...] = ()
    n_choices: int | None = None  # of a discrete action
    observation_spaces: tuple[Space, ...] = ()  # by name; those not listed follow from their arrays
    action_space: Space | None = None
    # The names of the channels of each array but the images, by `Space.name`.
    observation_names: dict[str, Any] = field(default_factory=dict)
    action_names: tuple[str, ...] = ()
    has_rewards: bool = True  # otherwise they are stored as zeros
