"""Every kind of save, when the disk fills up or the process is killed in the middle of it."""

import os
import resource
import signal
import stat
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from fastdt import Policy, train
from fastdt._util.files import atomic_write
from fastdt.cli import main
from tests.episodes import random_checkpoint
from tests.training.runs import TINY, interrupt_at, logged, random_data, same_weights

ROOM = 1000  # bytes: less than any of these files has


@contextmanager
def full_disk(room=ROOM):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def command(*arguments):
    with pytest.raises(SystemExit) as exited:
        main([*map(str, arguments), "--overwrite", "--json"])
    if exited.value.code:
        raise OSError(exited.value.code)


SAVES = {
    "checkpoint": lambda folder, seed: Policy(random_checkpoint(seed=seed)).save(folder),
    "buffer": lambda folder, seed: random_data(seed=seed).save(folder / "data[1]"),
    "run": lambda folder, seed: train(random_data(), folder, seed=seed, overwrite=True, **TINY),
    "convert": lambda folder, seed: command("convert", folder.parent, folder, "--target", seed),
    "collect": lambda folder, seed: command(
        *("collect", "random", "--env=CartPole-v1", "--episodes=2", "--seed", seed),
        *("--out", folder / "data"),
    ),
}


def contents(folder):
    files = (file for file in folder.iterdir() if not file.name.endswith(".lock"))
    return {file.name: file.read_bytes() for file in files}


@pytest.fixture
def folder(tmp_path):
    random_checkpoint().save(tmp_path)
    return tmp_path / "out"


@pytest.mark.parametrize("kind", SAVES)
def test_a_full_disk_changes_nothing(folder, kind):
    SAVES[kind](folder, 0)
    before = contents(folder)
    with pytest.raises(OSError, match=f"too large: '{folder}"), full_disk():
        SAVES[kind](folder, 1)
    assert contents(folder) == before


def die_while_saving(folder):
    """SIGXFSZ ends a child in the middle of a write, with no more clean-up than after kill -9."""
    import envpool  # noqa: F401  (these take seconds, and the children share them)
    import torch._dynamo  # noqa: F401

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for kind in [*SAVES] * 2:
        if os.fork() == 0:
            sys.dont_write_bytecode = True
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            with full_disk():
                SAVES[kind](Path(folder, kind), 1)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGXFSZ


def test_a_killed_save_leaves_one_draft_which_the_next_removes(folder):
    before = {}
    for kind, save in SAVES.items():
        save(folder.parent / kind, 0)
        before[kind] = contents(folder.parent / kind)
    script = f"import {__name__} as tests; tests.die_while_saving({str(folder.parent)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
    for kind, save in SAVES.items():
        left = contents(folder.parent / kind)
        (draft,) = left.keys() - before[kind].keys()
        assert len(left.pop(draft)) == ROOM and left == before[kind]
        save(folder.parent / kind, 1)
        after = contents(folder.parent / kind)
        assert after.keys() == before[kind].keys() and after != before[kind]


def test_a_run_resumes_after_its_metrics_filled_the_disk(tmp_path, monkeypatch):
    data, settings = random_data(), TINY | {"log_every": 1}
    train(data, tmp_path / "whole", **settings)
    with pytest.raises(OSError, match="too large"), ExitStack() as disk:
        interrupt_at(monkeypatch, 1, lambda: disk.enter_context(full_disk()))
        train(data, tmp_path / "broken", **settings)
    assert (tmp_path / "broken/metrics.jsonl").stat().st_size == ROOM
    train(data, tmp_path / "broken", resume=True)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    assert logged(tmp_path / "whole", "loss") == logged(tmp_path / "broken", "loss")


def test_a_run_resumes_from_a_copy_whose_metrics_end_within_a_line(tmp_path):
    train(data := random_data(), tmp_path, log_every=1, **TINY)
    (file := tmp_path / "metrics.jsonl").write_bytes(file.read_bytes()[:-20])
    train(data, tmp_path, resume=True, steps=13)
    assert list(logged(tmp_path, "loss")) == [*range(1, 12), 13]


def test_two_saves_to_one_path_both_finish(tmp_path):
    with atomic_write(file := tmp_path / "file") as slow:
        with atomic_write(file) as quick:
            quick.write(b"quick")
        slow.write(b"slow")
    assert contents(tmp_path) == {"file": b"slow"}


def test_a_private_file_stays_private(tmp_path):
    (file := random_checkpoint().save(tmp_path)).chmod(0o600)
    assert stat.S_IMODE(random_checkpoint().save(file).stat().st_mode) == 0o600


def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="other than a file"):
        random_data().save(pipe)
    assert pipe.is_fifo()
