"""The GPU benchmark's peers take the model's actions, so that time on a GPU is not lost on them."""

from dataclasses import replace

import pytest

from benchmarks.cases import Case
from benchmarks.gpu.peers import ResidentRings, ResidentWindow
from benchmarks.memory_peers import PAPER_GTRXL
from benchmarks.test_act import check_same_actions
from benchmarks.trimmed import Trimmed
from fastdt import Policy
from fastdt.engines.cuda.gpu import Gpu
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec
from tests.episodes import VARIANTS, assert_close, play, random_checkpoint, random_episode


@pytest.mark.parametrize(
    ("variant", "num_envs"), [("small", None), ("online_dt", 3), ("kzl_atari", None)]
)
def test_a_captured_peer_acts_as_the_model(cuda, variant, num_envs):
    checkpoint = random_checkpoint(replace(VARIANTS[variant], n_layers=2))
    model = Trimmed(checkpoint, fused_attention=False)
    peer = ResidentWindow(checkpoint, num_envs, model, Gpu("cuda"), captured=True)
    check_same_actions(checkpoint, Case(variant, variant, None, num_envs=num_envs), peer)


def test_the_captured_gtrxl_acts_as_the_model(cuda):
    spec = replace(PAPER_GTRXL, width=16, n_layers=2, context=4)
    checkpoint, episode = untrained(spec, ActingSpec()), random_episode(spec)
    peer = ResidentRings(checkpoint, Gpu("cuda"))
    assert_close(play(peer, episode), play(Policy(checkpoint), episode))
