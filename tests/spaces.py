"""Gymnasium spaces of every kind, and random policies for them."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, ConvLayer, StatePart
from fastdt.spec.spaces import action_space_of, spaces_of
from tests.episodes import SMALL


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


ROBOT = spaces.Dict(
    arm=spaces.Dict(joints=spaces.Box(-1, 1, (3,)), gripper=spaces.MultiBinary(2)),
    front=image(12, 10, 3),
    wrist=image(2, 9, 9),
    mode=spaces.Discrete(3, start=-1),
    mission=spaces.Text(5),
)
OBSERVATIONS = {
    "matrix": spaces.Box(-1, 1, (5, 4)),
    "scalar": spaces.Box(-1, 1, ()),
    "channels_last": image(9, 8, 3),
    "grey": image(16, 17),
    "stacked_colour": image(2, 9, 8, 3),
    "discrete": spaces.Discrete(16),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-2, 0]]),
    "binary": spaces.MultiBinary(6),
    "blackjack": spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11), spaces.Discrete(2)]),
    "long_tuple": spaces.Tuple([spaces.Discrete(n + 2) for n in range(12)]),
    "robot": ROBOT,
}
ACTIONS = {
    "vector": spaces.Box(-1, 1, (3,)),
    "matrix": spaces.Box(-1, 1, (2, 3)),
    "discrete": spaces.Discrete(6),
    "shifted": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([3, 4, 5], start=[0, -2, 7]),
    "binary": spaces.MultiBinary([2, 2]),
    "integer_box": spaces.Box(-1, 2, (2,), np.int64),
}


def samples(space, count):
    (space := deepcopy(space)).seed(0)
    return [space.sample() for _ in range(count)]


def checkpoint_for(observed, allowed=ACTIONS["vector"], seed=0, model=SMALL, **acting):
    keys, action = spaces_of(observed), action_space_of(allowed)
    convs = ConvLayer(5, 3, 2), ConvLayer(4, 2, 1)
    parts = [
        StatePart(x.image_shape, convs)
        if x.kind == "image"
        else StatePart((x.size,), (), x.choices)
        for x in keys
    ]
    model = replace(
        model,
        state_shape=(sum(x.size for x in keys),),
        parts=parts,
        n_actions=sum(action.all_choices) or action.size,
        head="categorical" if action.all_choices else "gaussian",
    )
    units = {
        "state_mean": np.concatenate([x.start or [0] * x.size for x in keys]),
        "state_std": np.concatenate([[255 if x.kind == "image" else 1] * x.size for x in keys]),
        "target_return": 30,
        "return_scale": 20,
    }
    return untrained(
        model, ActingSpec(observation_keys=keys, action_space=action, **units | acting), seed
    )
