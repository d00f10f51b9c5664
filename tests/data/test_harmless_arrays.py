"""Well-flagged tables load as flagged, whatever else they hold."""

import numpy as np
import pytest

from tests.data.recordings import lengths_of


def table(lengths):
    rng, steps = np.random.default_rng(0), sum(lengths)
    return {
        "observations": rng.normal(size=(steps, 3)),
        "actions": rng.normal(size=(steps, 1)),
        "rewards": rng.random(steps),
        "terminals": np.isin(np.arange(1, steps + 1), np.cumsum(lengths)),
        "timeouts": np.zeros(steps, bool),
    }


def test_a_mask_beside_very_short_episodes():
    lengths = [1, 2, 1, 1, 3, 1, 2] * 5
    data = table(lengths)
    assert lengths_of(data | {"masks": 1.0 - data["terminals"]}) == lengths


@pytest.mark.parametrize("name", ["last_action", "action_mask"])
def test_a_binary_action_is_no_end_flag(name):
    assert lengths_of(table([30, 20]) | {name: np.arange(50) % 2}) == [30, 20]


def test_episode_ends_as_running_totals():
    data = table([30, 20, 7]) | {"episode_ends": np.array([30, 50, 57])}
    assert lengths_of(data) == [30, 20, 7]
    del data["terminals"], data["timeouts"]
    assert lengths_of(data) == [30, 20, 7]
    with pytest.raises(ValueError, match="episode_ends has 3 rows"):
        lengths_of(data | {"episode_ends": np.array([29, 49, 56])})


def test_days_of_the_week_are_not_seven_environments():
    data = table([364] * 5)
    day = np.arange(364 * 5) * 2 * np.pi / 7
    price = data["observations"][:, 0].cumsum()
    assert lengths_of(data | {"observations": np.c_[np.sin(day), np.cos(day), price]}) == [364] * 5


@pytest.mark.parametrize("name", ["is_terminal", "timed_out"])
def test_a_second_flag_of_one_kind_matters_only_if_it_disagrees(name):
    data = table([30, 20, 7])
    assert lengths_of(data | {name: data["terminals"]}) == [30, 20, 7]
    with pytest.raises(ValueError, match=name):
        lengths_of(data | {name: np.arange(57) == 9})
