"""No command loses its work, or replaces a file unasked."""

import json
import signal
import subprocess
import sys

import pytest

from fastdt import TrajectoryBuffer
from fastdt._util.files import reserve
from fastdt.envs import collection
from fastdt.interop import load_checkpoint
from tests.episodes import VARIANTS, random_checkpoint

COLLECT = "collect", "--env=CartPole-v1", "--num-envs=2", "--out=data"
EVAL = "eval", "run", "--env=Hopper-v4", "--episodes=1", "--env-option=max_episode_steps=2"
USER_CODE = """
import itertools, pathlib, signal
import numpy as np

calls = itertools.count()

def at_call_50(event):
    def act(observations):
        if next(calls) == 50:
            event()
        return np.zeros(len(observations), int)
    return act

def swallow():
    try:
        signal.raise_signal(signal.SIGTERM)
    except BaseException:
        pass

SIGINT = at_call_50(lambda: signal.raise_signal(signal.SIGINT))
SIGTERM = at_call_50(lambda: signal.raise_signal(signal.SIGTERM))
SIGHUP = at_call_50(lambda: signal.raise_signal(signal.SIGHUP))
swallowing = at_call_50(swallow)
writing = at_call_50(lambda: pathlib.Path("data").write_text("theirs"))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "events.py").write_text(USER_CODE)
    random_checkpoint(VARIANTS["gym"]).save("run")
    # The test runner may itself have been started with some of these ignored.
    handlers = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)}
    yield tmp_path
    sys.modules.pop("events", None)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("policy", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129), ("swallowing", 143)]
)
def test_a_stopped_collect_keeps_its_episodes(fastdt, folder, policy, status):
    before = signal.getsignal(signal.SIGTERM)
    assert fastdt(*COLLECT, f"events:{policy}", "--steps=1000") == status
    assert TrajectoryBuffer.load("data.partial").n_steps > 70  # of 100, in episodes of under 15
    assert not (folder / "data").exists() and signal.getsignal(signal.SIGTERM) == before


def test_collect_goes_on_under_nohup(fastdt):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert "wrote data" in fastdt(*COLLECT, "events:SIGHUP", "--steps=200")


@pytest.mark.parametrize(
    ("policy", "file"), [("random", "data"), ("events:SIGTERM", "data.partial")]
)
def test_a_signal_does_not_cut_the_save_short(fastdt, monkeypatch, policy, file):
    save = TrajectoryBuffer.save

    def disturbed(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        save(*arguments, **options)

    monkeypatch.setattr(TrajectoryBuffer, "save", disturbed)
    fastdt(*COLLECT, policy, "--steps=200")
    assert TrajectoryBuffer.load(file).n_steps > 70


@pytest.mark.parametrize("limit", ["-v", "-d"])
def test_collect_under_a_limit_on_address_space(limit):
    command = sys.executable, "-m", "fastdt", *COLLECT, "random", "--episodes=5"
    subprocess.run(["sh", "-c", f'ulimit {limit} 5000000 && exec "$@"', "-", *command], check=True)
    assert TrajectoryBuffer.load("data").n_episodes == 5


def test_a_full_buffer_stops_collect_rather_than_drop_episodes(fastdt, monkeypatch):
    fastdt(*COLLECT, "random", "--episodes=40")
    monkeypatch.setattr(collection, "free_address_space", lambda: 20_000)
    assert "can hold only" in fastdt(*COLLECT, "random", "--episodes=40", "--overwrite")
    whole, kept = (TrajectoryBuffer.load(name).episodes for name in ("data", "data.partial"))
    assert kept.lengths.tolist() == whole.lengths[: len(kept.lengths)].tolist()


def test_a_file_that_appears_during_collect_is_kept_too(fastdt, folder):
    assert "data exists" in fastdt(*COLLECT, "events:writing", "--steps=200")
    assert (folder / "data").read_text() == "theirs"
    assert TrajectoryBuffer.load("data.partial").n_steps >= 200


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("data", (*COLLECT, "random", "--episodes=1")),
        ("a.safetensors", ("convert", "run", "a.safetensors")),
        ("a.svg", (*EVAL, "--targets=1", "--plot=a.svg")),
        ("a.mp4", (*EVAL, "--video=a.mp4")),
    ],
)
def test_a_file_is_replaced_only_when_asked(fastdt, folder, monkeypatch, name, command):
    monkeypatch.setattr(
        "fastdt.envs.video.record_video", lambda *given: given[-1].write_bytes(b"film")
    )
    with reserve(file := folder / name, overwrite=False):
        assert "another command is writing" in fastdt(*command, "--overwrite")
        file.write_bytes(b"mine")
    assert "Pass --overwrite" in fastdt(*command)
    assert file.read_bytes() == b"mine"
    assert "error" not in fastdt(*command, "--overwrite")
    assert file.read_bytes() != b"mine" and not list(folder.glob(".*"))


def test_the_default_plot_passes_over_a_name_that_another_command_holds(fastdt, folder):
    with reserve(folder / "returns.png", overwrite=False):
        assert json.loads(fastdt(*EVAL, "--targets=1", "--json"))["plot"] == "returns-2.png"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run other", "no checkpoint at other. Name an environment with --env"),
        ("run runs/b --targets 1,2", "--targets does not go with several runs"),
        ("run 3600", "--target 3600"),
    ],
)
def test_eval_names_what_is_wrong_with_a_second_argument(fastdt, arguments, message):
    assert message in fastdt("eval", *arguments.split())


def test_convert_stores_an_environments_options(fastdt):
    option = "--env-option=post_constraint=true"
    assert "(--env)" in fastdt("convert", "run", "out", option)
    fastdt("convert", "run", "out", option, "--env=Humanoid-v4")
    assert load_checkpoint("out").acting.env_options == {"post_constraint": True}
