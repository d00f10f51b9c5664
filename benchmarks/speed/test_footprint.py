"""What a policy costs a process: time and memory to its first action, and over a long run."""

import statistics
import time

from benchmarks.cases import checkpoint_of
from benchmarks.speed.common import run_script

FIRST_ACTION = """
import time, numpy, fastdt
policy, obs = fastdt.Policy.load(sys.argv[1]), numpy.zeros(11)
policy.act(obs)
"""


def test_first_action_of_a_new_process(benchmark, report, tmp_path):
    file, runs = checkpoint_of("gym").save(tmp_path), []

    def start():
        began = time.time()
        _, acted, peak = run_script(FIRST_ACTION + "figures.append(time.time())", file)
        runs.append((acted - began, peak))

    benchmark.pedantic(start, rounds=9)
    seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
    report += ["", f"new process to first action: {seconds:.2f} s, {megabytes:.0f} MB at peak"]
    assert seconds < 0.5
    assert megabytes < 100


def test_memory_over_a_million_steps(benchmark, report, tmp_path):
    script = """
def play(n_steps):
    for step in range(n_steps):
        policy.act(obs, 0.001, first=step % 1000 == 0)
        if step % 100 == 0:
            time.sleep(0.0003)  # so that the worker thread prefills too
    return megabytes("VmRSS")
figures += play(2_000), play(1_000_000)
"""
    file = checkpoint_of("gym").save(tmp_path)
    _, before, after, _ = benchmark.pedantic(run_script, (FIRST_ACTION + script, file))
    report += ["", f"memory over a million steps: {before:.2f} MB before, {after:.2f} MB after"]
    assert after - before < 0.5  # a leak of one byte a step would add 1 MB
