"""What a policy is, as plain data: its network (`ModelSpec`) and its units (`ActingSpec`)."""

from fastdt.spec.acting import MAX_HORIZON, UNBOUNDED, ActingSpec
from fastdt.spec.compiled import CompiledSpec
from fastdt.spec.model import (
    ATARI_CONVS,
    ATARI_EMBEDDING,
    EMBED_NORM_EPS,
    MAX_CONTEXT,
    MAX_VALUES,
    MAX_WIDTH,
    SINUSOID_BASE,
    Activation,
    Attention,
    ConvLayer,
    DenseLayer,
    Head,
    ModelSpec,
    PolicySpec,
    StatePart,
    TransformerSpec,
)
from fastdt.spec.spaces import Shape, Space
from fastdt.spec.trajectory import SEARCH_OPTIONS, Objective, SearchSpec, TrajectorySpec

__all__ = [
    "ATARI_CONVS",
    "ATARI_EMBEDDING",
    "EMBED_NORM_EPS",
    "MAX_CONTEXT",
    "MAX_HORIZON",
    "MAX_VALUES",
    "MAX_WIDTH",
    "SEARCH_OPTIONS",
    "SINUSOID_BASE",
    "UNBOUNDED",
    "ActingSpec",
    "Activation",
    "Attention",
    "CompiledSpec",
    "ConvLayer",
    "DenseLayer",
    "Head",
    "ModelSpec",
    "Objective",
    "PolicySpec",
    "SearchSpec",
    "Shape",
    "Space",
    "StatePart",
    "TrajectorySpec",
    "TransformerSpec",
]
