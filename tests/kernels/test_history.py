import pytest
import torch

from fastdt_kernels.history import delay, scan
from tests.kernels.twins import DEVICE, assert_equals_twin, integers, randoms

CAPACITY = 11
PASSES = [(-2, 1), (1, 4), (4, 5), (5, 11), (5, 11)]  # slots; the last pass is given again


def check_passes(launch, inputs, expected):
    """Three sequences [3, CAPACITY, width], of which the middle one is spare."""
    history = torch.full((3, CAPACITY, expected.shape[2]), torch.nan, device=DEVICE)
    rows = integers([[2], [-1], [0]])
    for first, end in PASSES:
        tokens = torch.arange(first, end, device=DEVICE)
        stored = (rows >= 0) & (tokens >= 0)
        slots = (rows * CAPACITY + tokens).where(stored, -1)
        result = launch(*inputs[:, tokens].flatten(0, 1).unbind(1), slots, history)
        assert_equals_twin(result, (expected[:, tokens] * stored[..., None]).flatten(0, 1))
    assert history[1].isnan().all()


@pytest.mark.parametrize("distance", [1, 2, 7, 40])
@pytest.mark.parametrize("width", [1, 131])
def test_delay(width, distance):
    inputs = randoms()(3, CAPACITY, 2, width)
    expected = torch.nn.functional.pad(inputs[:, :, 1], (0, 0, distance, 0))[:, :CAPACITY]
    check_passes(lambda _, source, *rest: delay(source, distance, *rest), inputs, expected)


@pytest.mark.parametrize("width", [1, 131])
def test_scan(width):
    inputs = randoms()(3, CAPACITY, 2, width)
    inputs[:, 0, 0] = torch.nan  # the first token's decay is not used
    decay, expected = inputs.double().unbind(2)
    for token in range(1, CAPACITY):
        expected[:, token] += decay[:, token] * expected[:, token - 1]
    check_passes(scan, inputs, expected)
