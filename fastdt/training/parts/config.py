"""Groups of settings. A method's config lists the groups that it reads, and adds its own settings.

A setting is written `name: Setting[type, "its command-line help", limit] = default`, and the limit
is optional. To change only a default, a method writes `name: type = default`.
"""

import dataclasses
import difflib
import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated as Setting
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

from fastdt._util.plain_data import PlainData
from fastdt.data.batches import Hindsight, RewardRule, Strategy
from fastdt.spec import Activation, Attention

Model = Literal["decision", "trajectory"]
# As a flag, each of these lists is text with commas.
Names = tuple[str, ...] | None
Numbers = tuple[float, ...] | None
Env = Any  # An id or None. From Python, also an environment or a function that makes one.
# These may be Python objects, of which a run stores only the name.
CODE_SETTINGS = "env", "loss", "model"
# The settings that `TrajectoryBuffer.load` takes under the same name.
READING_SETTINGS = (
    *("max_episode_steps", "discrete", "observations", "actions", "rewards", "success"),
    *("episode", "rate", "image_size", "filter_key"),
)
NAME_SETTINGS = "observation_names", "action_names"
LIMIT_SETTINGS = "action_low", "action_high"


class Limit(NamedTuple):
    text: str  # It completes "the setting must be ...".
    allows: Callable[[float], bool]


def between(lowest: int, highest: int) -> Limit:
    return Limit(f"between {lowest} and {highest:,}", lambda x: lowest <= x <= highest)


MAX_STEPS, MAX_BATCH = 10**9, 2**20
COUNT, BATCH, SHARE = between(1, MAX_STEPS), between(1, MAX_BATCH), between(0, 1)
POSITIVE = Limit("positive", lambda x: x > 0)
NOT_NEGATIVE = Limit("at least 0", lambda x: x >= 0)
BELOW_ONE = Limit("at least 0 and below 1", lambda x: 0 <= x < 1)
POSITIVE_SHARE = Limit("above 0 and at most 1", lambda x: 0 < x <= 1)


@dataclass(frozen=True)
class RunConfig(PlainData):
    """What every run has. Each of the other groups includes it."""

    env: Setting[Env, "An EnvPool or Gymnasium id, for action bounds and evaluation."] = None
    env_options: dict[str, Any] = field(default_factory=dict)
    steps: Setting[int, "The number of updates.", COUNT] = 20_000
    seed: Setting[int, "Seeds weights, batches, dropout and evaluation.", between(0, 2**63 - 1)] = 0
    device: Setting[str, "cpu, cuda or cuda:1."] = "cpu"
    threads: Setting[int | None, "By default, as many as PyTorch uses.", between(1, 1024)] = None
    log_every: Setting[int, "Updates between two lines of metrics.", COUNT] = 100
    save_seconds: Setting[float, "The most work that a crash can lose."] = 60
    eval_every: Setting[int | None, "Updates between evaluations; by default 10%.", COUNT] = None
    eval_episodes: Setting[int, "0 turns evaluation off.", between(0, 1_000_000)] = 10
    tensorboard: Setting[bool, "Also write TensorBoard's event files."] = False
    observation_names: Setting[Names, "One for each channel, separated by commas."] = None
    action_names: Setting[Names, "One for each dimension or choice, separated by commas."] = None

    evaluates_start: ClassVar[bool] = False  # whether the policy is evaluated before any update

    @property
    def evaluates(self) -> bool:
        return bool(self.env and self.eval_episodes)

    @property
    def loads_best(self) -> bool:
        """Whether the folder loads the best policy, and not the latest."""
        return False

    @property
    def env_id(self) -> str | None:
        return self.env if isinstance(self.env, str) else None

    @property
    def env_name(self) -> str:
        return self.env_id or name_of(self.env)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, (_, _, *limits) in self.declarations():
            for limit in limits:
                if (value := getattr(self, name)) is not None and not limit.allows(value):
                    raise ValueError(f"{name} must be {limit.text}, not {value}")
        if not (
            isinstance(self.env, str | None) or callable(self.env) or hasattr(self.env, "step")
        ):
            raise ValueError(
                "env must be an id or, from Python, a Gymnasium environment or a function that "
                f"makes one, not {reprlib.repr(self.env)}"
            )
        if self.env_options and not self.env:
            raise ValueError("env_options describe an environment, but there is none (--env)")
        object.__setattr__(self, "env_options", storable("env_options", self.env_options))

    @classmethod
    def declarations(cls) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Each `Setting`'s name and arguments. A method's own come after those of its groups."""
        for group in reversed(cls.__mro__):
            for name, annotation in inspect.get_annotations(group).items():
                if hasattr(annotation, "__metadata__"):
                    kind, *others = get_args(annotation)
                    flag_type = str | None if kind in (Names, Numbers, Env) else kind
                    yield name, (flag_type, *others)

    @classmethod
    def check_names(cls, settings: Mapping[str, Any]) -> None:
        names = field_names(cls)
        for name in settings.keys() - names:
            close = difflib.get_close_matches(name, names, 1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(names)}"
            raise ValueError(f"there is no setting {name!r}: {hint}")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        cls.check_names(settings)
        return cls(**settings)

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class OptimizerConfig(RunConfig):
    optimizer: Setting[Literal["adamw", "muon"], "Muon takes only the blocks' matrices."] = "adamw"
    learning_rate: Setting[float, "The schedule's peak.", POSITIVE] = 1e-3
    warmup_steps: Setting[int, "At most a tenth of the updates.", between(0, MAX_STEPS)] = 500
    schedule: Setting[Literal["constant", "cosine"], "After warm-up; cosine ends at 0."] = "cosine"
    beta2: Setting[float, "AdamW's second decay rate.", BELOW_ONE] = 0.95
    weight_decay: Setting[float, "Decoupled, as in AdamW.", NOT_NEGATIVE] = 0.1
    gradient_clip: Setting[float, "The largest norm of a gradient.", POSITIVE] = 1


@dataclass(frozen=True)
class DatasetConfig(RunConfig):
    data_steps: Setting[int | None, "Read only the first episodes, up to this many steps."] = None
    max_episode_steps: Setting[int | None, "For datasets that do not mark time-outs."] = None
    discrete: Setting[bool | None, "By default, actions are if they are single integers."] = None
    rename: dict[str, Any] = field(default_factory=dict)  # of the data's arrays; "" leaves one out
    # `TrajectoryBuffer.load` documents these, and their flags are those of `fastdt inspect`.
    observations: tuple[str, ...] | None = None
    actions: tuple[str, ...] | None = None
    rewards: str | None = None
    success: str | None = None
    episode: str | None = None
    rate: float | None = None
    image_size: tuple[int, ...] | None = None
    filter_key: Setting[str | None, "The list of a robomimic file's demonstrations to read."] = None
    action_low: Setting[Numbers, "A continuous action's limits: one, or one a dimension."] = None
    action_high: Setting[Numbers, "By default, the environment's or the data's."] = None
    best_fraction: Setting[float, "Keep this share of steps, best first.", POSITIVE_SHARE] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.action_low is None) != (self.action_high is None):
            raise ValueError("action_low and action_high must be given together")


@dataclass(frozen=True)
class ValidationConfig(DatasetConfig):
    validation: Setting[
        float | None, "The share of episodes held out; 0.1 without --env, or else 0.", BELOW_ONE
    ] = None

    @property
    def validation_share(self) -> float:
        return (0 if self.env else 0.1) if self.validation is None else self.validation

    @property
    def loads_best(self) -> bool:
        return self.validation_share > 0 and not self.env


@dataclass(frozen=True)
class SizeConfig(RunConfig):
    """A new transformer's shape. With a checkpoint to start from, the defaults are its own."""

    width: Setting[int | None, "The size of a token's vector; 128 by default."] = None
    n_layers: Setting[int | None, "Transformer blocks; 3 by default."] = None
    n_heads: Setting[int | None, "Attention heads in each block; 1 by default."] = None
    activation: Setting[Activation | None, "The MLPs' activation; relu by default."] = None


@dataclass(frozen=True)
class BlockConfig(RunConfig):
    rms_norm: Setting[bool | None, "RMSNorm in the blocks, in place of layer norm."] = None
    gated_mlp: Setting[bool | None, "Gated MLPs: SwiGLU, if the activation is silu."] = None
    relative_positions: Setting[bool | None, "Transformer-XL's attention scores."] = None
    gated: Setting[bool | None, "GTrXL's gates, in place of residual sums."] = None
    span_ramp: Setting[int | None, "Learn each head's span, which fades over these steps."] = None


@dataclass(frozen=True)
class HindsightConfig(RunConfig):
    """Relabelling goals, for a method that reads no reward."""

    hindsight: Setting[Strategy | None, "Relabel goals with these outcomes of the episode."] = None
    hindsight_share: Setting[float, "The share of a batch that is relabelled.", SHARE] = 0.8
    goal_tolerance: Setting[float | None, "The distance within which a goal is reached."] = None
    goal_ends_episode: Setting[bool, "Whether reaching the goal ends an episode."] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        needs_tolerance = self.goal_ends_episode or self._reward_rule() != "dense"
        if self.hindsight and needs_tolerance and self.goal_tolerance is None:
            raise ValueError(
                "relabelling needs goal_tolerance: the distance within which a goal is reached"
            )
        if self.hindsight and self.given().get("delayed_rewards"):
            raise ValueError("goals cannot be relabelled with delayed_rewards")

    def _reward_rule(self) -> RewardRule:
        return "dense"  # It is the one rule that needs no tolerance.


@dataclass(frozen=True)
class GoalConfig(HindsightConfig):
    """Relabelling goals and their rewards."""

    goal_reward: Setting[RewardRule, "The environment's: 0 or -1, 1 or 0, or -distance."] = "sparse"

    def _reward_rule(self) -> RewardRule:
        return self.goal_reward


@dataclass(frozen=True)
class SupervisedConfig(OptimizerConfig):
    """Supervised learning on windows of episodes."""

    context: Setting[int | None, "Steps that an action can see; 20 by default."] = None
    attention: Setting[Attention | None, "window by default, or sliding with learned spans."] = None
    batch_size: Setting[int, "Windows in an update, over all processes.", BATCH] = 64
    micro_batch: Setting[int | None, "Windows in a pass; fewer take less memory.", BATCH] = None
    weighting: Setting[Literal["length", "uniform"], "How likely each episode is."] = "length"
    decay: Setting[Literal["matrices", "all"], "Which weights decay."] = "matrices"
    dropout: Setting[float, "On embeddings, attention and residual branches.", BELOW_ONE] = 0.1
    precision: Setting[
        Literal["float32", "bfloat16"] | None, "By default, float32 on a CPU and mixed on a GPU."
    ] = None


@dataclass(frozen=True)
class ImitationConfig(SupervisedConfig):
    """Predicting actions from returns-to-go, as a Decision Transformer does."""

    delayed_rewards: Setting[bool | None, "Condition on the whole episode's return."] = None
    return_scale: Setting[float | None, "A divisor; by default, the returns' typical size."] = None
    sample: Setting[bool | None, "Whether the policy draws its actions."] = None
    anchor: Setting[Literal["start", "end", "full"], "How windows lie in their episode."] = "full"
    reward_weight: Setting[float, "Weighs the reward head's loss; 0 omits it.", NOT_NEGATIVE] = 0.1
    span_penalty: Setting[float, "The loss for each step of a layer's span.", NOT_NEGATIVE] = 2e-6
    loss: Any = None  # the user's, in place of the loss on actions: see custom_loss.py

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.loss is None or callable(self.loss)):
            raise ValueError(f"loss must be a Python function, not {reprlib.repr(self.loss)}")


@dataclass(frozen=True)
class RoundsConfig(RunConfig):
    """Learning online: each round plays episodes, then makes updates."""

    env: Setting[Env, "An EnvPool or Gymnasium id, to play and evaluate in."] = None
    episodes_per_round: Setting[int, "Up to 64 are played at once.", between(0, MAX_BATCH)] = 8
    updates_per_round: Setting[int, "Updates after each round's episodes.", COUNT] = 100
    buffer_steps: Setting[int, "The most steps that the buffer keeps.", COUNT] = 1_000_000
    acting_precision: Setting[
        Literal["float32", "int16", "bfloat16", "int8"], "Of the policy that plays the rounds."
    ] = "float32"

    @property
    def loads_best(self) -> bool:
        return True  # A policy that gathers its own data can get worse at any time.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.env:
            raise ValueError("learning online needs an environment: give one (--env)")


@dataclass(frozen=True)
class ReplayConfig(RoundsConfig):
    """Rounds whose buffer may rank its episodes."""

    buffer_episodes: Setting[int, "The most episodes that the buffer keeps.", COUNT] = 1000
    keep: Setting[Literal["newest", "best"], "Which episodes a full buffer keeps."] = "newest"


@dataclass(frozen=True)
class ScratchConfig(RoundsConfig):
    """Rounds that begin with no data."""

    random_episodes: Setting[int, "Played first, to fix the normalisation.", BATCH] = 64


@dataclass(frozen=True)
class OffPolicyConfig(ScratchConfig, HindsightConfig, OptimizerConfig):
    """Q-learning on relabelled transitions."""

    width: Setting[int, "The width of each network."] = 64
    n_layers: Setting[int, "Residual blocks in each network."] = 2
    batch_size: Setting[int, "Transitions in an update.", BATCH] = 256
    buffer_episodes: Setting[int, "The most episodes that the buffer keeps.", COUNT] = 100_000
    target_rate: Setting[float, "The target networks' Polyak rate, tau.", POSITIVE_SHARE] = 0.05
    random_actions: Setting[float, "The share of explored actions that are random.", SHARE] = 0.2
    noise: Setting[float, "Added to the other continuous actions, which span ±1.", SHARE] = 0.2
    action_penalty: Setting[float, "On a continuous action's square before tanh.", SHARE] = 0.01
    hindsight: Strategy = "future"
    episodes_per_round: int = 16
    updates_per_round: int = 40
    learning_rate: float = 3e-3
    warmup_steps: int = 100
    weight_decay: float = 0.01


def field_names(kind: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(kind)]


def name_of(code: Any) -> str:
    """Of a function, a class or an object. A wrapped environment has the inner one's."""
    code = code if isinstance(code, type) else getattr(code, "unwrapped", code)
    return getattr(code, "__name__", type(code).__name__).strip("<>")


def reading_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's settings that say how to read its dataset, for `TrajectoryBuffer.load`."""
    rename = {name: new or None for name, new in (settings.get("rename") or {}).items()}
    options = {name: settings.get(name) for name in READING_SETTINGS} | {"rename": rename or None}
    return {name: value for name, value in options.items() if value is not None}


def hindsight_of(config: RunConfig) -> Hindsight | None:
    """How the buffer is to relabel goals, if this run does that."""
    if not isinstance(config, HindsightConfig) or not config.hindsight:
        return None
    rule = config.goal_tolerance, config._reward_rule(), config.goal_ends_episode
    return Hindsight(config.hindsight, config.hindsight_share, *rule)


def storable(name: str, value: Any) -> Any:
    """An environment's option as the run's files will give it back."""
    if isinstance(value, list | tuple):
        return [storable(name, item) for item in value]
    if isinstance(value, dict):
        if name == "env_options":  # None unsets an option that a starting policy has stored.
            return {key: x if x is None else storable(key, x) for key, x in value.items()}
        return {str(key): storable(name, item) for key, item in value.items()}
    if not isinstance(value, bool | int | float | str):
        raise ValueError(f"the option {name} must be numbers, text or true or false, not {value!r}")
    return value
