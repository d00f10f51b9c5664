"""What the control loop may rely on: no allocation, system call, lock or data race."""

import pytest

from fastdt import Policy
from support.builds import built, run
from tests.episodes import VARIANTS, random_checkpoint

CALLS = {"tiny": 1_000_000, "hopper": 300, "atari": 160, "traced": 300}


def counts(file, n_calls, mode):
    output = run(built("real_time"), file, n_calls, mode, timeout=300)
    return dict(
        zip(["allocations", "locks", "system calls"], map(int, output.split()), strict=True)
    )


def test_each_counter_counts(policy_files):
    assert all(counts(policy_files("tiny"), 100, "control").values())


@pytest.mark.parametrize("model", CALLS)
def test_manual_prefill_needs_no_allocation_lock_or_system_call(policy_files, model):
    assert not any((seen := counts(policy_files(model), CALLS[model], "manual")).values()), seen


@pytest.mark.parametrize("model", CALLS)
def test_with_a_worker_no_thread_allocates(policy_files, model):
    assert counts(policy_files(model), CALLS[model], "worker")["allocations"] == 0


@pytest.mark.parametrize("variant", ["small", "sliding"])
def test_acting_swapping_and_watching_do_not_race(tmp_path, variant):
    file = Policy(random_checkpoint(VARIANTS[variant])).save(tmp_path / "policy.fastdt")
    run(built("threads", "thread"), file, timeout=300)
