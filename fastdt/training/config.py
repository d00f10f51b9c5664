"""The settings that every run has, and those of offline training."""

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated as Help
from typing import Any, Literal, Self

from fastdt._util.plain_data import PlainData, check_range
from fastdt.data.batches import RewardRule, Strategy
from fastdt.spec import Activation, Attention, Head

MAX_STEPS = 10**9
MAX_BATCH = 2**20

# The settings that are fields of the specs.
MODEL_SETTINGS = (
    "width",
    "n_layers",
    "n_heads",
    "context",
    "n_timesteps",
    "attention",
    "activation",
    "head",
    "relative_positions",
    "gated",
    "span_ramp",
)
ACTING_SETTINGS = ("delayed_rewards", "return_scale", "target_return", "sample")


@dataclass(frozen=True)
class RunConfig(PlainData):
    """What every method's run has. The text beside each field is its command-line help."""

    env: Help[str | None, "An EnvPool or Gymnasium id, for action bounds and evaluation."] = None
    env_options: dict[str, Any] = field(default_factory=dict)
    steps: Help[int, "Updates."] = 20_000
    seed: Help[int, "Of the weights, batches, dropout and evaluation."] = 0
    device: Help[str, "cpu, cuda or cuda:1."] = "cpu"
    threads: Help[int | None, "By default, as many as PyTorch uses."] = None
    log_every: Help[int, "Updates between two lines of metrics."] = 100
    save_seconds: Help[float, "The most work that a crash can lose."] = 60
    eval_every: Help[int | None, "Updates between evaluations; by default, a tenth of all."] = None
    eval_episodes: Help[int, "0 turns evaluation off."] = 10
    tensorboard: Help[bool, "Also write TensorBoard's event files."] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("steps", "log_every", "eval_every", "threads"):
            if (value := getattr(self, name)) is not None:
                check_range(name, value, 1, 1024 if name == "threads" else MAX_STEPS)
        if self.env_options and not self.env:
            raise ValueError("env_options describe an environment, but there is none (--env)")
        object.__setattr__(self, "env_options", storable("env_options", self.env_options))
        check_range("seed", self.seed, 0, 2**63 - 1)
        check_range("eval_episodes", self.eval_episodes, 0, 1_000_000)

    @classmethod
    def names(cls) -> list[str]:
        """The settings that this method takes."""
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def check_names(cls, settings: Mapping[str, Any]) -> None:
        names = cls.names()
        for name in settings.keys() - names:
            close = difflib.get_close_matches(name, names, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(names)}"
            raise ValueError(f"there is no setting {name!r}: {hint}")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        cls.check_names(settings)
        return cls(**settings)

    @property
    def evaluates_start(self) -> bool:
        return False

    @property
    def loads_best(self) -> bool:
        """Whether the run's folder loads the policy that evaluated best, rather than the latest."""
        return False

    def _check_share(self, *names: str) -> None:
        for name in names:
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {getattr(self, name)}")

    def _check_not_negative(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) < 0:
                raise ValueError(f"{name} must not be negative, but is {value}")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be positive, not {value}")


def storable(name: str, value: Any) -> Any:
    """An environment's option as the run's files will give it back."""
    if isinstance(value, list | tuple):
        return [storable(name, item) for item in value]
    if isinstance(value, dict):
        if name == "env_options":  # None unsets an option that a starting policy has stored
            return {key: x if x is None else storable(key, x) for key, x in value.items()}
        return {str(key): storable(name, item) for key, item in value.items()}
    if not isinstance(value, bool | int | float | str):
        raise ValueError(f"the option {name} must be numbers, text or true or false, not {value!r}")
    return value


@dataclass(frozen=True)
class TrainConfig(RunConfig):
    """Offline training. With `init`, the model's and the units' defaults are the checkpoint's."""

    data_steps: Help[int | None, "Read only the first episodes, up to this many steps."] = None
    max_episode_steps: Help[int | None, "For datasets that do not mark time-outs."] = None
    discrete: Help[bool | None, "By default, actions are if they are single integers."] = None
    rename: dict[str, Any] = field(default_factory=dict)  # of the data's arrays; "" leaves one out
    best_fraction: Help[float, "Keep the best episodes that hold this share of the steps."] = 1
    behavior_cloning: Help[bool | None, "Leave the return-to-go out."] = None
    delayed_rewards: Help[bool | None, "Condition on the whole episode's return."] = None
    return_scale: Help[float | None, "A divisor; by default, the returns' typical size."] = None
    target_return: Help[float | None, "By default, the data's best return."] = None
    sample: Help[bool | None, "Whether the policy draws its actions."] = None
    reward_weight: Help[float, "Of the reward head's loss. 0 leaves that head out."] = 0.1

    hindsight: Help[Strategy | None, "Relabel goals with these outcomes of the episode."] = None
    hindsight_share: Help[float, "Of a batch, that is relabelled."] = 0.8
    goal_reward: Help[RewardRule, "The environment's: 0 or -1, 1 or 0, or -distance."] = "sparse"
    goal_tolerance: Help[float | None, "The distance within which it counts a goal reached."] = None
    goal_ends_episode: Help[bool, "Whether it ends an episode at the goal."] = False

    architecture: Help[Literal["gym", "atari"] | None, "The paper's two kinds of embedding."] = None
    width: Help[int | None, "128 by default."] = None
    n_layers: Help[int | None, "3 by default."] = None
    n_heads: Help[int | None, "1 by default."] = None
    context: Help[int | None, "Steps that an action can see; 20 by default."] = None
    n_timesteps: Help[int | None, "Timestep embeddings; by default, the longest episode."] = None
    attention: Help[Attention | None, "window by default, or sliding with learned spans."] = None
    activation: Help[Activation | None, "relu by default."] = None
    head: Help[Head | None, "By default tanh, or categorical for discrete actions."] = None
    relative_positions: Help[bool | None, "Transformer-XL's attention scores."] = None
    gated: Help[bool | None, "GTrXL's gates, in place of residual sums."] = None
    span_ramp: Help[int | None, "Learn each head's span, which fades over these steps."] = None
    span_penalty: Help[float, "The loss of a step of span, in each layer."] = 2e-6

    batch_size: Help[int, "Windows an update, over all processes."] = 64
    micro_batch: Help[int | None, "Windows a forward pass; fewer take less memory."] = None
    weighting: Help[Literal["length", "uniform"], "Of episodes, when windows are drawn."] = "length"
    anchor: Help[Literal["start", "end", "full"], "How windows lie in their episode."] = "full"
    optimizer: Help[Literal["adamw", "muon"], "Muon takes only the blocks' matrices."] = "adamw"
    learning_rate: Help[float, "At its peak."] = 1e-3
    warmup_steps: Help[int, "At most a tenth of the updates."] = 500
    schedule: Help[Literal["constant", "cosine"], "After warm-up; cosine ends at zero."] = "cosine"
    beta2: Help[float, "AdamW's second decay rate."] = 0.95
    weight_decay: Help[float, "Decoupled, as in AdamW."] = 0.1
    decay: Help[Literal["matrices", "all"], "Which weights decay."] = "matrices"
    gradient_clip: Help[float, "The largest norm of a gradient."] = 1
    dropout: Help[float, "Of embeddings, attention weights and residual branches."] = 0.1
    precision: Help[
        Literal["float32", "bfloat16"] | None, "By default, float32 on a CPU and mixed on a GPU."
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("batch_size", self.batch_size, 1, MAX_BATCH)
        if self.micro_batch is not None:
            check_range("micro_batch", self.micro_batch, 1, MAX_BATCH)
        check_range("warmup_steps", self.warmup_steps, 0, MAX_STEPS)
        self._check_positive("learning_rate", "gradient_clip")
        for name in ("dropout", "beta2"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1: {getattr(self, name)}")
        self._check_not_negative("weight_decay", "span_penalty", "reward_weight")
        self._check_share("hindsight_share")
        measured = self.goal_ends_episode or self.goal_reward != "dense"
        if self.hindsight and measured and self.goal_tolerance is None:
            raise ValueError(
                "relabelling needs goal_tolerance: the distance within which a goal is reached"
            )
        if self.hindsight and self.delayed_rewards:
            raise ValueError("goals cannot be relabelled with delayed_rewards")
        if not 0 < self.best_fraction <= 1:
            raise ValueError(f"best_fraction must be above 0 and at most 1: {self.best_fraction}")
