"""The settings of a Trajectory Transformer's run."""

from dataclasses import dataclass
from typing import Annotated as Help
from typing import Any, Literal

from fastdt.bins import Spacing
from fastdt.spec import Objective, SearchSpec
from fastdt.training.config import TrainConfig

Model = Literal["decision", "trajectory"]

# The model of Janner et al. (2021), for the settings that are not given.
PAPER_MODEL: dict[str, Any] = {
    "bins": 100,
    "n_layers": 4,
    "n_heads": 4,
    "context": 10,
    "activation": "gelu",
}


@dataclass(frozen=True)
class TrajectoryConfig(TrainConfig):
    """With `init`, the defaults of the model, its bins and its search are the checkpoint's."""

    model: Literal["trajectory"] = "trajectory"
    bins: Help[int | None, "Tokens that a dimension's values fall into; 100 by default."] = None
    spacing: Help[Spacing, "Bins of equal counts (quantile), equal widths, or between."] = "mixed"
    discount: Help[float | None, "Of the value tokens; 0.99 by default."] = None
    termination_reward: Help[
        float | None, "Replaces the last reward of an episode that terminated."
    ] = None
    action_weight: Help[float, "Of an action's tokens in the loss; the others have 1."] = 5

    objective: Help[Objective | None, "What plans are ranked by; reward by default."] = None
    beam_width: Help[int | None, "Plans kept at each depth; 32 by default."] = None
    horizon: Help[int | None, "Steps in a plan; 5 by default."] = None
    history: Help[int | None, "Earlier steps that a plan starts from; 5 by default."] = None
    samples: Help[int | None, "Actions drawn for each beam and step; 2 by default."] = None
    discard: Help[
        float | None, "The mass of unlikely actions not drawn; 0.6 by default, or 0 if discrete."
    ] = None

    behavior_cloning: bool = True  # there is no return token

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("action_weight", "bins")
        SearchSpec(**self.search_settings)

    @property
    def search_settings(self) -> dict[str, Any]:
        """Those that were given."""
        values = {name: getattr(self, name, None) for name in SearchSpec.__dataclass_fields__}
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def names(cls) -> list[str]:
        unused = "behavior_cloning delayed_rewards return_scale target_return sample architecture"
        unused += " n_timesteps head anchor relative_positions gated span_ramp span_penalty"
        unused += " reward_weight"
        return [name for name in super().names() if name not in unused.split()]
