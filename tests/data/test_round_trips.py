"""Episodes that are written out in any supported way come back the same, or are refused."""

import itertools

import numpy as np
import pytest

from fastdt.data import TrajectoryBuffer
from tests.data.recordings import assert_holds, columns_of, flat, only, play
from tests.data.test_tables import in_groups, write_hdf5, write_npz, write_pickle

OPTIONAL = (
    *("terminals", "timeouts", "dones", "next_observations"),
    *("episode_starts", "episode_ends", "episode_ids"),
)
SUBSETS = [names for size in range(8) for names in itertools.combinations(OPTIONAL, size)]
SPELLINGS = {
    "terminals": ["terminals", "Terminated", "is_terminal", "isTerminal"],
    "timeouts": ["timeouts", "time_outs", "TimeLimit.truncated", "TRUNCATIONS"],
    "dones": ["dones", "Done", "is_done"],
    "next_observations": ["next_observations", "nextObs", "next-states"],
    "episode_starts": ["episode_starts", "is_first"],
    "episode_ends": ["episode_ends", "is_last"],
    "episode_ids": ["episode_ids", "episode_index"],
}


def states_every_end(names):
    return bool({*names} - {"terminals", "timeouts"}) or {"terminals", "timeouts"} <= {*names}


class Trial:
    def __init__(self, seed, kind, folder):
        self.rng = rng = np.random.default_rng(seed)
        self.path, self.limit = folder / "data", int(rng.integers(12, 60))
        # A smooth episode that ends at once is still at its start, where no reset can be seen.
        lengths = rng.integers(6 if kind == "smooth" else 1, self.limit, rng.integers(8, 20))
        lengths[rng.random(len(lengths)) < rng.choice([0, 0.3, 0.7, 1])] = self.limit
        self.episodes = [play(rng, n, n < self.limit, kind) for n in lengths]
        self.spelling = {name: self.pick(*choices) for name, choices in SPELLINGS.items()}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def spelled(self, table, names):
        return {self.spelling.get(k, k): array for k, array in only(table, *names).items()}

    def comes_back(self, data, names, write=None, **options):
        """False if it is refused. Any other result fails the test."""
        if write:
            write(self.path, data)
        try:
            buffer = TrajectoryBuffer.load(self.path if write else data, **options)
        except ValueError as error:
            assert "damaged" not in str(error)
            return False
        says_how = "terminals" in names or {"dones", "timeouts"} <= {*names}
        assert_holds(buffer, self.episodes, says_how)
        return True


@pytest.mark.parametrize("kind", ["smooth", "noise", "grid"])
@pytest.mark.parametrize("seed", range(2))
def test_flat_tables_with_any_subset_of_the_flags(tmp_path, seed, kind):
    for number, names in enumerate(SUBSETS):
        trial = Trial([seed, number], kind, tmp_path)
        write = trial.pick(None, None, None, write_hdf5, write_npz, write_pickle)
        table = trial.spelled(flat(trial.episodes), names)
        # Without dynamics to go by, only the environment can say that time-outs are left out.
        is_known = (kind != "smooth" and names == ("terminals",)) or trial.pick(True, False)
        back = trial.comes_back(
            table, names, write, env_time_limit=trial.limit if is_known else None
        )
        assert back or not states_every_end(names) or kind != "smooth", names


@pytest.mark.parametrize("names", [(), ("terminals",), ("timeouts",), ("next_observations",)])
def test_flat_tables_with_little_to_go_by(tmp_path, names):
    for seed in range(60):
        trial = Trial(seed, "smooth", tmp_path)
        back = trial.comes_back(trial.spelled(flat(trial.episodes), names), names)
        assert back or names != ("next_observations",)


@pytest.mark.parametrize("kind", ["smooth", "noise", "grid"])
@pytest.mark.parametrize("link", ["next_observations", "env_ids", "episode_ids"])
def test_environments_that_wrote_in_turns(tmp_path, kind, link):
    for seed in range(40):
        trial = Trial(seed, kind, tmp_path)
        flags = trial.pick(("dones",), ("terminals", "timeouts"), ("dones", "episode_starts"))
        # On a grid, a single change of turn can fall between equal observations and not show.
        turn = trial.pick(1, 2, 7, 32 if kind != "grid" else 3)
        table = flat(trial.episodes, n_envs=trial.pick(2, 3, 8), turn=turn)
        data, write = trial.spelled(table, (*flags, link)), trial.pick(None, write_hdf5)
        back = trial.comes_back(data, flags, write)
        assert back or kind == "grid", seed


@pytest.mark.parametrize("kind", ["smooth", "noise"])
def test_terminal_flags_that_stay_on(tmp_path, kind):
    for seed in range(100):
        trial = Trial(seed, kind, tmp_path)
        table = flat(trial.episodes)
        steps_left = np.concatenate([np.arange(len(e.rewards))[::-1] for e in trial.episodes])
        terminates = np.array([e.terminated for e in trial.episodes])[table["episode_ids"]]
        table["terminals"] = terminates & (steps_left < trial.pick(3, 5))
        more = trial.pick(("next_observations",), ("episode_ends",), *[()] * (kind == "smooth"))
        names = ("terminals", "timeouts", *more)
        assert trial.comes_back(trial.spelled(table, names), names) or not more, seed


@pytest.mark.parametrize("kind", ["smooth", "noise", "grid"])
def test_a_table_for_each_episode_is_never_refused(tmp_path, kind):
    for number, names in enumerate(SUBSETS[::3]):
        trial = Trial(number, kind, tmp_path)
        data = [trial.spelled(columns_of(e, i), names) for i, e in enumerate(trial.episodes)]
        write = trial.pick(*[None] * 8, write_pickle, write_hdf5)
        if write is write_hdf5:
            data = in_groups({f"traj_{i}": table for i, table in enumerate(data)})
        assert trial.comes_back(data, names, write), names
