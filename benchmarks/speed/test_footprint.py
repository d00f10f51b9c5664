"""What a policy costs a process: time and memory to its first action, and over a long run."""

import json
import statistics
import subprocess
import sys
import time

from benchmarks.cases import checkpoint_of

PRELUDE = """
import json, sys, time
import numpy as np
import fastdt

def megabytes(field):
    line = next(line for line in open("/proc/self/status") if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6

policy, obs = fastdt.Policy.load(sys.argv[1]), np.zeros(11)
policy.act(obs)
"""


def in_new_process(script, file):
    command = [sys.executable, "-c", PRELUDE + script, file]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_first_action_of_a_new_process(benchmark, report, tmp_path):
    file, runs = checkpoint_of("gym").save(tmp_path), []

    def start():
        began = time.time()
        acted, peak = in_new_process('print([time.time(), megabytes("VmHWM")])', file)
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
            time.sleep(0.0003)  # so that the worker takes its part
    return megabytes("VmRSS")
print([play(2_000), play(1_000_000)])
"""
    file = checkpoint_of("gym").save(tmp_path)
    before, after = benchmark.pedantic(in_new_process, (script, file), rounds=1)
    report += ["", f"memory over a million steps: {before:.2f} MB before, {after:.2f} MB after"]
    assert after - before < 0.5  # a byte a step would be 1
