"""Updates on a GPU against those on the CPU. It needs only what `make gpu-check` has."""

import numpy as np
import pytest
import torch

from fastdt.models.untrained import untrained
from fastdt.training.methods.decision_transformer import Imitation, TrainConfig
from fastdt.training.parts.specs import derive_specs
from fastdt.training.run.processes import Processes, use_device
from tests.training.runs import TINY, random_data

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-3), (None, 5e-2)])
@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ({}, {}),
        ({}, {"micro_batch": 3}),
        ({}, {"attention": "sliding"}),
        ({"obs_shape": (2, 8, 8), "choices": 3}, {}),
    ],
)
def test_the_loss_follows_the_cpu(data, settings, precision, tolerance):
    data, losses = random_data(**data), {}
    config = TrainConfig(**TINY, **settings, dropout=0, precision=precision)
    start = untrained(*derive_specs(data, None, config))
    for name in ("cpu", "cuda"):
        with use_device(name, None) as device:
            learner = Imitation(start, data, config, device, Processes())
            losses[name] = [learner.update(step)["loss"] for step in range(config.steps)]
    np.testing.assert_allclose(losses["cuda"], losses["cpu"], rtol=tolerance)


def test_the_update_that_captures_the_graphs_drops_what_a_later_one_would():
    """A resumed run captures them at another step than the whole run did."""
    data, config = random_data(), TrainConfig(**TINY, dropout=0.5, precision="float32")
    with use_device("cuda", None) as device:
        whole = Imitation(
            untrained(*derive_specs(data, None, config)), data, config, device, Processes()
        )
        whole.update(0)
        resumed = Imitation(whole.checkpoint(), data, config, device, Processes())
        assert resumed.update(1) == pytest.approx(whole.update(1), rel=1e-5)
