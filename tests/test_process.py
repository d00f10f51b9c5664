"""A policy as a guest in someone's process: imports, threads, idling, forks and exit."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from fastdt import Policy, _engine
from fastdt.compiler.rules import EpisodeRules
from tests.episodes import VARIANTS, assert_close, play, random_checkpoint, random_episode

GYM = VARIANTS["gym"]
SLOW = replace(GYM, context=200)  # rebuilding its window takes milliseconds
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_script(tmp_path, script, spec=GYM):
    prelude = (
        "import os, sys, threading, time, numpy as np, fastdt\n"
        "load = lambda **options: fastdt.Policy.load(sys.argv[1], **options)\n"
        "obs = np.ones(11)\n"
    )
    command = [sys.executable, "-c", prelude + script, random_checkpoint(spec).save(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def workers(name="fastdt"):
    """The nanoseconds on a processor of each thread with this name."""
    tasks = [
        t for t in Path("/proc/self/task").iterdir() if (t / "comm").read_text() == f"{name}\n"
    ]
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}


def started_since(others, name):
    return {thread: used for thread, used in workers(name).items() if thread not in others}


def test_acting_imports_only_numpy_and_safetensors(tmp_path):
    script = """
load().act(obs)
files = {name: getattr(module, "__file__", None) or "" for name, module in sys.modules.items()}
print(sorted({name.split(".")[0] for name in files if "site-packages" in files[name]}))
"""
    imported = {name for name in run_script(tmp_path, script).split("'")[1::2] if name[0] != "_"}
    assert imported - {"fastdt"} == {"numpy", "safetensors"}


def test_exit_with_workers_busy_and_daemon_threads_acting(tmp_path):
    script = """
def act_forever(policy):
    while True:
        policy.act(obs)
for _ in range(3):
    threading.Thread(target=act_forever, args=[load(threads=2, context=3)], daemon=True).start()
policy = load()
for _ in range(205):
    policy.act(obs)
time.sleep(0.02)
policy.act(obs)
print("done")
"""
    assert run_script(tmp_path, script, SLOW) == "done"


@pytest.mark.parametrize("threads", [1, 2])
def test_a_forked_child_carries_on_the_episode(tmp_path, threads):
    script = f"""
policy, twin, unused = load(threads={threads}), load(background=False), load()
for step in range(215):
    time.sleep(0.01 * (step > 200))
    twin.act(obs * step % 3), policy.act(obs * step % 3)
    if step > 200:  # the worker is now somewhere in its rebuild
        if os.fork() == 0:
            error = max(abs(policy.act(obs) - twin.act(obs)).max() for _ in range(3))
            del policy, unused
            os._exit(int(error > 1e-5))
        print(os.wait()[1], end="")
"""
    assert run_script(tmp_path, script, SLOW) == "0" * 14


@linux_only
@pytest.mark.parametrize("threads", [1, 3])
def test_workers_prepare_and_then_use_no_cpu(threads):
    others, affinity = workers(), os.sched_getaffinity(0)
    policy = Policy(random_checkpoint(GYM), threads=threads)
    time.sleep(0.05)
    ours = partial(started_since, others, "fastdt")
    at_load = ours()
    assert len(at_load) == max(1, threads - 1)
    play(policy, random_episode(GYM), lambda: time.sleep(0.003))
    time.sleep(0.3)
    after_episode = ours()
    assert after_episode != at_load
    time.sleep(0.2)
    assert ours() == after_episode
    assert os.sched_getaffinity(0) == affinity
    del policy
    time.sleep(0.05)
    assert not ours()


@linux_only
def test_a_starved_worker_borrows_the_callers_core_and_gives_it_back(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    script = """
import subprocess
ours, other = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, {ours, other})
twin, before = load(background=False), set(os.listdir("/proc/self/task"))
policy = load()
time.sleep(0.1)
started = set(os.listdir("/proc/self/task")) - before
(worker,) = (int(x) for x in started if open(f"/proc/self/task/{x}/comm").read() == "fastdt\\n")
os.sched_setaffinity(0, {ours})
for step in range(210):
    twin.act(obs * step % 3), policy.act(obs * step % 3)
os.setpriority(os.PRIO_PROCESS, worker, 19)
rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
try:
    os.sched_setaffinity(rival.pid, {other})
    for step in range(30):
        time.sleep(0.002)
        assert abs(policy.act(obs * step % 3) - twin.act(obs * step % 3)).max() < 1e-5
finally:
    rival.kill()
print(os.sched_getaffinity(worker) == {other})
"""
    assert run_script(tmp_path, script, SLOW) == "True"


@linux_only
def test_no_thread_is_started_without_background():
    checkpoint = random_checkpoint(GYM)
    others = {*Path("/proc/self/task").iterdir()}
    policy = Policy(checkpoint, background=False)
    play(policy, random_episode(GYM), policy.prepare)
    assert {*Path("/proc/self/task").iterdir()} <= others
    with pytest.raises(ValueError, match="busy_wait keeps the background worker awake"):
        Policy(checkpoint, background=False, busy_wait=True)


@linux_only
@pytest.mark.parametrize("attention", ["window", "sliding"])
def test_the_cache_warmer_follows_the_caller_at_idle_priority_and_then_rests(attention):
    others, cores = workers("fastdt-cache"), os.sched_getaffinity(0)
    policy = Policy(random_checkpoint(replace(GYM, attention=attention)))
    time.sleep(0.1)
    (warmer,) = started_since(others, "fastdt-cache")
    try:
        for core in sorted(cores)[:2]:
            os.sched_setaffinity(0, {core})
            for _ in range(2000):  # on a busy machine, it may wait long for its turn
                if os.sched_getaffinity(int(warmer)) != {core}:
                    policy.act(np.ones(11), 0), time.sleep(0.003)
            assert os.sched_getaffinity(int(warmer)) == {core}
    finally:
        os.sched_setaffinity(0, cores)
    assert os.sched_getscheduler(int(warmer)) == os.SCHED_IDLE
    time.sleep(0.5)
    used = workers("fastdt-cache")[warmer]
    time.sleep(0.1)
    assert workers("fastdt-cache")[warmer] == used


@linux_only
@pytest.mark.parametrize("threads", [1, 2])
def test_a_busy_waiting_worker_never_sleeps_and_changes_no_action(threads):
    checkpoint, episode, others = random_checkpoint(GYM), random_episode(GYM), workers()
    policy = Policy(checkpoint, threads=threads, busy_wait=True)
    actions = play(policy, episode, lambda: time.sleep(0.001))
    time.sleep(0.1)
    (worker,) = started_since(others, "fastdt")
    assert "State:\tR" in Path(f"/proc/self/task/{worker}/status").read_text()
    del policy
    assert_close(actions, play(Policy(checkpoint, background=False), episode), 1e-5)


@linux_only
def test_a_swapped_out_model_stops_busy_waiting():
    checkpoint, names = random_checkpoint(GYM), ("fastdt", "fastdt-cache")
    others = {name: workers(name) for name in names}
    policy = Policy(checkpoint, busy_wait=True)
    play(policy, random_episode(GYM), lambda: time.sleep(0.001))
    old = {name: started_since(others[name], name).keys() for name in names}
    policy.swap(checkpoint)
    used = lambda: [workers(name)[thread] for name in names for thread in old[name]]  # noqa: E731
    for _ in range(100):  # at idle priority, a thread may wait long for its last turn
        before = used()
        time.sleep(0.1)
        if rests := used() == before:
            break
    assert rests and len(before) == 2


def test_a_child_forked_during_a_swap_and_a_step_can_use_the_policy(tmp_path):
    script = """
policy = load()
def forever(work, *arguments):
    while True:
        work(*arguments)
for job in ([policy.swap, sys.argv[1]], [policy.act, obs, 0]):
    threading.Thread(target=forever, args=job, daemon=True).start()
for _ in range(4):
    time.sleep(0.03)
    if os.fork() == 0:
        policy.reset(), policy.swap(sys.argv[1])
        os._exit(int(abs(policy.act(obs) - load().act(obs)).max() > 1e-5))
    print(os.wait()[1], end="")
"""
    assert run_script(tmp_path, script) == "0000"


def test_many_policies_in_many_threads():
    checkpoint, episode = random_checkpoint(GYM), random_episode(GYM)
    expected = play(Policy(checkpoint, background=False), episode)
    policies = [Policy(checkpoint, threads=1 + i % 2) for i in range(32)]
    with ThreadPoolExecutor(8) as pool:
        for actions in pool.map(lambda policy: play(policy, episode), policies):
            assert_close(actions, expected, 1e-5)


def test_threads_sharing_a_policy_are_refused_and_corrupt_nothing():
    """A refusal can only happen while the other thread is inside `act` without the GIL."""
    checkpoint, obs = random_checkpoint(GYM), np.ones(11)
    policy, actions, refusals = Policy(checkpoint), [], []

    def act_until_refused_often():
        while len(refusals) < 100 and len(actions) < 20_000:
            try:
                actions.append(policy.act(obs))
            except RuntimeError as error:
                refusals.append(str(error))

    threads = [threading.Thread(target=act_until_refused_often) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert "another thread is using this policy" in refusals[0]
    alone = Policy(checkpoint)
    expected = [alone.act(obs) for _ in range(len(actions) + 1)]
    assert_close(policy.act(obs), expected[-1], 1e-5)


def test_a_thread_is_refused_until_the_others_whole_refresh_ends(monkeypatch):
    """Taking new weights goes on in Python after the engine's part."""
    checkpoint, obs = random_checkpoint(GYM, horizon=9), np.ones(10)
    policy, original, errors = Policy(checkpoint), EpisodeRules.of, []

    def interrupted(*arguments):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as other:
            errors.extend(other.submit(*c).exception() for c in ([policy.act, obs], [policy.reset]))
        return original(*arguments)

    monkeypatch.setattr(EpisodeRules, "of", interrupted)
    policy.refresh(checkpoint)
    assert ["another thread" in str(error) for error in errors] == [True, True]
    assert_close(policy.act(obs), Policy(checkpoint).act(obs), 1e-5)


@pytest.mark.parametrize("name", ["Actor", "CpuEngine", "WindowEngine", "Fingerprint"])
def test_the_engines_objects_cannot_exist_unconstructed(name):
    kind = getattr(_engine, name)
    for new in (kind.__new__, kind.__base__.__new__, object.__new__):
        with pytest.raises(TypeError):
            new(kind)
