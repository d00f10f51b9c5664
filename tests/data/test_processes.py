"""A buffer in worker processes, and a mapped file that another program overwrites."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from fastdt.data import TrajectoryBuffer

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def filled(reward=1.0, steps=1000, **options):
    buffer = TrajectoryBuffer(10 * steps, **options)
    buffer.add_episode(np.ones((steps, 8)), np.full((steps, 2), 0.5), np.full(steps, reward))
    return buffer


def use(buffer):
    buffer.add_episode(*buffer.episode(0))
    assert (buffer.sample(4, 1).rewards == 1).all()


def test_a_child_forked_during_an_add_can_use_the_buffer():
    buffer, stop = filled(), threading.Event()

    def keep_using():
        while not stop.is_set():
            use(buffer)

    threads = [threading.Thread(target=keep_using) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=use, args=(buffer,))
            child.start()
            child.join(30)
            child.kill()
            assert child.exitcode == 0
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def draw(buffer):
    return buffer.n_episodes, *buffer.sample(8, 1).timesteps.ravel().tolist()


def send_draw(buffer, pipe):
    pipe.send(draw(buffer))


def draw_in_worker(buffer, method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=send_draw, args=(buffer, theirs))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    return ours.recv()


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_each_worker_of_a_seeded_buffer_has_a_repeatable_stream_of_its_own(method):
    def run():
        buffer = filled(seed=0)
        return [draw_in_worker(buffer, method), draw_in_worker(buffer, method), draw(buffer)]

    draws = run()
    assert len(set(draws)) == 3 and draws == run()
    assert draws[2] == draw(filled(seed=0))


def test_a_spawned_worker_sees_the_episodes_added_before_it_started():
    buffer = filled()
    assert draw_in_worker(buffer, "spawn")[0] == 1
    use(buffer)
    assert draw_in_worker(buffer, "spawn")[0] == 2


def test_a_file_that_fits_in_memory_is_free_to_change(tmp_path):
    filled(steps=1_600_000).save(path := tmp_path / "data")  # 70 MB
    buffer = TrajectoryBuffer.load(path)
    path.write_bytes(b"")
    use(buffer)


@pytest.mark.parametrize("steps", [1000, 1])
def test_an_overwritten_mapped_file_is_refused(tmp_path, steps):
    filled().save(path := tmp_path / "data")
    filled(-7.0, steps).save(tmp_path / "other")
    os.utime(path, (0, 0))
    buffer = TrajectoryBuffer.load(path, memory_map=True)
    shutil.copy(tmp_path / "other", path)
    for call in (
        lambda: buffer.sample(4, 2),
        lambda: buffer.episode(0),
        lambda: buffer.save(path),
        buffer.relabel_returns,
    ):
        with pytest.raises(ValueError, match="overwritten in place"):
            call()
    assert path.read_bytes() == (tmp_path / "other").read_bytes()


CUT_WHILE_SAMPLING = """
import mmap, os, sys, threading, fastdt
buffer = fastdt.TrajectoryBuffer.load(sys.argv[1], memory_map=True)
own = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
batch = buffer.sample(20_000, 50)
threading.Timer(0.05, os.truncate, (sys.argv[1], 0)).start()
try:
    while True:
        buffer.sample(20_000, 50, out=batch)
except ValueError as error:
    print(error, flush=True)
own[0]
"""


def test_cutting_the_file_during_a_sample_is_an_error_and_other_bus_errors_stay_fatal(tmp_path):
    filled().save(tmp_path / "data")
    command = [sys.executable, "-c", CUT_WHILE_SAMPLING, tmp_path / "data"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert "overwritten in place" in result.stdout
    assert result.returncode == -signal.SIGBUS
