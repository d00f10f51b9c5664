"""What a policy is, as plain data: its network (`ModelSpec`) and its units (`ActingSpec`)."""

from fastdt.spec.acting import MAX_HORIZON, UNBOUNDED, ActingSpec, ObservationKey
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
    Shape,
    TransformerSpec,
)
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
    "ObservationKey",
    "PolicySpec",
    "SearchSpec",
    "Shape",
    "TrajectorySpec",
    "TransformerSpec",
]
