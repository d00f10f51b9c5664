"""The GPU's peers take the model's actions. `make test` checks that without a GPU."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from benchmarks.cases import PAPER_GTRXL, checkpoint_of
from benchmarks.gpu.peers import ResidentRings, ResidentWindow
from benchmarks.peers.trimmed import Trimmed, check_same_actions
from fastdt import Policy
from fastdt.engines.cuda.gpu import Gpu
from fastdt.latency import synthetic_inputs
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec


@pytest.mark.parametrize(("name", "num_envs"), [("gym", None), ("online_dt", 3), ("atari", None)])
def test_a_captured_peer_acts_as_the_model(name, num_envs):
    full = checkpoint_of(name)
    spec = replace(full.model, width=32, n_layers=2, n_heads=2, context=4)
    checkpoint = untrained(spec, replace(full.acting, state_mean=(0.5,)))
    model = Trimmed(checkpoint, fused_attention=False)
    peer = ResidentWindow(checkpoint, num_envs, model, Gpu("cuda"), captured=True)
    check_same_actions(checkpoint, num_envs, peer)


def test_the_captured_gtrxl_acts_as_the_model():
    checkpoint = untrained(replace(PAPER_GTRXL, width=16, n_layers=2, context=4), ActingSpec())
    peer, policy = ResidentRings(checkpoint, Gpu("cuda")), Policy(checkpoint)
    for inputs in islice(synthetic_inputs(checkpoint), 17):
        np.testing.assert_allclose(peer.act(*inputs), policy.act(*inputs), rtol=0, atol=1e-4)
