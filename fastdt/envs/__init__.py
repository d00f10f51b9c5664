"""Batches of environments behind one interface, and the loop that plays a policy in them."""

from fastdt._util.extras import require

require("gymnasium", extra="envs")

import gymnasium

from fastdt.envs.adapters import BATCHED_ENVS, Envs, make_envs
from fastdt.envs.evaluation import Evaluation, evaluate
from fastdt.envs.rollout import RolloutStep, rollout
from fastdt.envs.tasks.corridor import Corridors

__all__ = ["Envs", "Evaluation", "RolloutStep", "evaluate", "make_envs", "rollout"]

gymnasium.register("fastdt/Graph-v0", "fastdt.envs.tasks.graph:Graph")
gymnasium.register("fastdt/KeyToDoor-v0", "fastdt.envs.tasks.key_to_door:KeyToDoor")
gymnasium.register("fastdt/PointMass-v0", "fastdt.envs.tasks.point_mass:PointMass")
gymnasium.register("fastdt/BitFlip-v0", "fastdt.envs.tasks.bit_flip:BitFlip")
gymnasium.register("fastdt/Dials-v0", "fastdt.envs.tasks.dials:Dials")
gymnasium.register("fastdt/CameraReach-v0", "fastdt.envs.tasks.camera_reach:CameraReach")
BATCHED_ENVS["fastdt/Corridor-v0"] = Corridors
