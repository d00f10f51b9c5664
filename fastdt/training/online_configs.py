"""The settings of the methods that learn online."""

from dataclasses import dataclass
from typing import Annotated as Help
from typing import Literal

from fastdt._util.plain_data import check_range
from fastdt.data.batches import RewardRule, Strategy
from fastdt.spec import MAX_CONTEXT, MAX_HORIZON, Attention
from fastdt.training.config import MAX_BATCH, MAX_STEPS, RunConfig, TrainConfig

_GOAL_SETTINGS = "hindsight hindsight_share goal_reward goal_tolerance goal_ends_episode"
_OPTIMIZER_SETTINGS = (
    "optimizer learning_rate warmup_steps schedule beta2 weight_decay gradient_clip"
)


def _offline_but(used: str) -> set[str]:
    """Offline training's own settings, except these and the optimiser's."""
    return set(TrainConfig.names()) - {*RunConfig.names(), *f"{used} {_OPTIMIZER_SETTINGS}".split()}


@dataclass(frozen=True)
class RoundsConfig(RunConfig):
    """Learning online: each round plays episodes, then makes updates."""

    env: Help[str | None, "An EnvPool or Gymnasium id, to play and evaluate in."] = None
    episodes_per_round: Help[int, "Played at once, in up to 64 environments."] = 8
    updates_per_round: Help[int, "Updates after each round's episodes."] = 100
    buffer_episodes: Help[int, "The most episodes that the buffer keeps."] = 1000
    buffer_steps: Help[int, "The most steps that the buffer keeps."] = 1_000_000
    keep: Help[Literal["newest", "best"], "Which episodes a full buffer keeps."] = "newest"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.env:
            raise ValueError("learning online needs an environment: give one (--env)")
        check_range("episodes_per_round", self.episodes_per_round, 0, MAX_BATCH)
        for name in ("updates_per_round", "buffer_episodes", "buffer_steps"):
            check_range(name, getattr(self, name), 1, MAX_STEPS)

    @property
    def loads_best(self) -> bool:
        """A policy that gathers its own data can get worse at any time."""
        return True


@dataclass(frozen=True)
class FinetuneConfig(RoundsConfig, TrainConfig):
    """Online Decision Transformer."""

    target_return: Help[float | None, "By default, the checkpoint's or the best so far."] = None
    eval_episodes: Help[int, "They decide which policy is kept as the best."] = 10
    exploration_return: Help[
        float | None, "By default, one standard deviation of the buffer's above the target."
    ] = None
    target_entropy: Help[
        float | None, "The least; by default -1 a dimension, or a fifth of a uniform choice's."
    ] = None
    temperature: Help[float, "The entropy's weight at first."] = 0.1
    temperature_rate: Help[float, "The learning rate of its logarithm."] = 1e-3
    learning_rate: float = 3e-4
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("temperature", "temperature_rate", "eval_episodes")

    @classmethod
    def names(cls) -> list[str]:
        fixed = "architecture width n_layers n_heads n_timesteps activation head behavior_cloning"
        fixed += " relative_positions gated span_ramp"
        return [name for name in super().names() if name not in fixed.split()]

    @property
    def evaluates_start(self) -> bool:
        return True


@dataclass(frozen=True)
class ScratchConfig(RoundsConfig):
    """Learning online from no data."""

    random_episodes: Help[int, "Played first. They fix the normalisation."] = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("random_episodes", self.random_episodes, 1, MAX_BATCH)


@dataclass(frozen=True)
class UpsideDownConfig(ScratchConfig, TrainConfig):
    """Upside-down reinforcement learning."""

    command_episodes: Help[int, "The best episodes, which the next command is taken from."] = 32
    horizon_scale: Help[float | None, "A divisor; by default, the first episodes' length."] = None
    episodes_per_round: int = 32
    updates_per_round: int = 50
    buffer_episodes: int = 700
    keep: Literal["newest", "best"] = "best"
    width: Help[int, "Of the model."] = 32
    n_layers: Help[int, "Transformer blocks."] = 1
    context: Help[int, "Steps that an action can see."] = 1
    n_timesteps: Help[int, "Timestep embeddings."] = 0
    batch_size: int = 256
    weighting: Literal["length", "uniform"] = "uniform"
    learning_rate: float = 5e-3
    weight_decay: float = 0.01
    dropout: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_positive("command_episodes", "horizon_scale")

    @classmethod
    def names(cls) -> list[str]:
        unused = "data_steps max_episode_steps discrete best_fraction behavior_cloning head"
        unused += f" rename target_return {_GOAL_SETTINGS}"
        return [name for name in super().names() if name not in unused.split()]


@dataclass(frozen=True)
class OffPolicyConfig(ScratchConfig, TrainConfig):
    """Hindsight experience replay, on DQN or DDPG."""

    discount: Help[float, "Of future rewards."] = 0.95
    target_rate: Help[float, "How far the target networks follow in an update."] = 0.05
    random_actions: Help[float, "The share of explored actions that are uniformly random."] = 0.2
    noise: Help[float, "Added to the others, if continuous; the bounds are at ±1."] = 0.2
    action_penalty: Help[float, "On the square of a continuous action before tanh."] = 0.01
    hindsight: Strategy = "future"
    episodes_per_round: int = 16
    updates_per_round: int = 40
    buffer_episodes: int = 100_000
    width: Help[int, "Of each network."] = 64
    n_layers: Help[int, "Residual blocks of each network."] = 2
    behavior_cloning: bool = True  # there is no return token
    batch_size: int = 256
    learning_rate: float = 3e-3
    warmup_steps: int = 100
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_share("target_rate", "random_actions", "noise", "action_penalty")
        self._check_positive("target_rate")
        if not 0 <= self.discount < 1:
            raise ValueError(f"discount must be at least 0 and below 1, not {self.discount}")

    @classmethod
    def names(cls) -> list[str]:
        unused = _offline_but(f"{_GOAL_SETTINGS} width n_layers batch_size") | {"keep"}
        return [name for name in super().names() if name not in unused]


@dataclass(frozen=True)
class TDMConfig(OffPolicyConfig):
    """Temporal difference models."""

    horizon: Help[int, "The most steps ahead that it predicts."] = 10
    goal_reward: RewardRule = "dense"  # which needs no tolerance. No reward is read.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("horizon", self.horizon, 1, MAX_HORIZON)

    @classmethod
    def names(cls) -> list[str]:
        return [name for name in super().names() if name not in ("discount", "goal_reward")]


@dataclass(frozen=True)
class PPOConfig(ScratchConfig, TrainConfig):
    """Proximal policy optimisation, by default of a GTrXL."""

    lstm: Help[bool, "An LSTM after the blocks. With --n-layers 0, a plain LSTM agent."] = False
    action_token: Help[bool, "Let the agent see its earlier actions."] = False
    contrastive_weight: Help[float, "Of CoBERL's loss. Try 0.05, with --lstm."] = 0
    segment: Help[int, "Steps a pass. The gradient stops at the memory of earlier ones."] = 128
    minibatches: Help[int, "An update learns from one of this many parts of the round."] = 4
    discount: Help[float, "Of future rewards."] = 0.99
    trace_decay: Help[float, "The advantage estimate's lambda."] = 0.9
    clip: Help[float, "The change in an action's probability, as a share, that pays."] = 0.2
    value_weight: Help[float, "Of the value's squared error."] = 0.5
    entropy_weight: Help[float, "Of the bonus for exploring."] = 0.01
    steps: int = 2000
    episodes_per_round: int = 64
    updates_per_round: int = 8
    buffer_steps: Help[int, "The most steps of one round that are learned from."] = 10_000_000
    sample: Help[bool | None, "Whether the policy draws its actions; by default, if discrete."] = (
        None
    )
    width: Help[int, "Of the model."] = 64
    n_layers: Help[int, "Transformer blocks."] = 2
    n_heads: Help[int, "Of each block."] = 4
    context: Help[int, "Steps that each block remembers, the current one included."] = 64
    relative_positions: bool = True
    gated: bool = True
    attention: Attention = "sliding"
    n_timesteps: int = 0
    behavior_cloning: bool = True  # there is no return token
    warmup_steps: int = 20
    weight_decay: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("episodes_per_round", self.episodes_per_round, 1, MAX_BATCH)
        check_range("minibatches", self.minibatches, 1, self.updates_per_round)
        check_range("segment", self.segment, 1, MAX_CONTEXT)
        self._check_share("discount", "trace_decay", "clip")
        self._check_positive("clip")
        self._check_not_negative("contrastive_weight", "value_weight", "entropy_weight")
        if not self.n_layers and (self.contrastive_weight or self.span_ramp):
            raise ValueError("the contrastive loss and learned spans need n_layers of at least 1")

    @classmethod
    def names(cls) -> list[str]:
        used = "sample width n_layers n_heads context activation relative_positions gated"
        unused = _offline_but(f"{used} span_ramp span_penalty") | {"keep", "buffer_episodes"}
        return [name for name in super().names() if name not in unused]
