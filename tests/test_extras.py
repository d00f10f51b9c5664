"""What works without each extra, and how a missing one is named.

Each case runs in a process that cannot import the packages left out. `python -m
tests.check_install` does the same with real installs.
"""

import json
import subprocess
import sys

import pytest

from fastdt.envs.demo import HOPPER
from tests.training.runs import random_data

EXTRAS = {
    "arrow": ["pyarrow"],
    "cuda": ["triton"],
    "data": ["h5py", "PIL"],
    "envs": ["envpool", "gymnasium"],
    "hub": ["huggingface_hub"],
    "lerobot": ["av"],
    "onnx": ["onnx", "onnxscript"],
    "plot": ["matplotlib"],
    "ros": ["rosbags", "apsw"],
    "torch": ["torch", "yaml"],
    "train": ["filelock", "tomli_w"],
    "video": ["imageio", "imageio_ffmpeg"],
}
WITH_ENVS = [*EXTRAS["envs"], "matplotlib", "PIL"]  # EnvPool brings the last two
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@pytest.fixture
def python(tmp_path):
    """Runs a script in the core install, with the packages named in `present` added."""
    random_data((11,), 3).save(tmp_path / "data")
    (tmp_path / "hopper").symlink_to(HOPPER)
    (tmp_path / "data.hdf5").write_bytes(HDF5_SIGNATURE)
    (tmp_path / "data.csv").touch(), (tmp_path / "data.mcap").touch()

    def run(script, *arguments, present=()):
        absent = [name for names in EXTRAS.values() for name in names if name not in present]
        script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{script}"
        command = [sys.executable, "-c", script, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.fixture
def command(python):
    return lambda line, **options: python(
        "from fastdt.cli import main; main()", *line.split(), **options
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--help", "finetune"),
        ("learn ppo --help", "--steps"),
        ("inspect data", "episodes"),
        ("convert hopper copy", "wrote"),
        ("bench hopper --steps 2", "pip install 'fastdt[torch]'"),
    ],
)
def test_the_core_runs(command, line, expected):
    result = command(line)
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout


@pytest.mark.parametrize(("line", "present"), [("bench hopper", []), ("demo", WITH_ENVS)])
def test_without_pytorch_nothing_is_compared(command, line, present):
    report = json.loads(command(f"{line} --steps 3 --json", present=present).stdout)
    assert list(report["latency_us"]) == ["fastdt"]
    assert report["largest_difference"] is None


def test_the_buffer_samples_in_the_core(python):
    script = "import fastdt; print(fastdt.TrajectoryBuffer.load('data').sample(4, 2).actions.shape)"
    assert python(script).stdout == "(4, 2, 3)\n"


@pytest.mark.parametrize("env", ["fastdt/PointMass-v0", "fastdt/Corridor-v0", "gymnasium:Taxi-v4"])
def test_other_environments_need_no_envpool(command, env):
    result = command(f"collect random --env {env} --episodes 1 --out more", present=["gymnasium"])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("line", "present", "extra"),
    [
        ("demo", [], "envs"),
        ("demo", ["gymnasium"], "envs"),
        ("eval hopper", [], "envs"),
        ("eval hopper --video hopper.mp4", ["gymnasium"], "video"),
        ("eval hopper --targets 1 2", ["gymnasium"], "plot"),
        ("collect random --env CartPole-v1 --episodes 1 --out more", [], "envs"),
        ("check hopper", WITH_ENVS, "torch"),
        ("bench hopper --gpu cuda", [], "cuda"),
        ("bench someone/policy", [], "hub"),
        ("convert hopper hopper.onnx", [], "onnx"),
        ("inspect data.hdf5", [], "data"),
        ("inspect data.csv", [], "arrow"),
        ("inspect data.mcap", [], "ros"),
        ("train data --out run", [], "train"),
        ("finetune hopper --data data", [], "train"),
        ("learn ppo --env CartPole-v1 --out run", [], "train"),
    ],
)
def test_a_command_names_its_missing_extra(command, line, present, extra):
    message = command(line, present=present).stderr
    assert message.endswith(f"pip install 'fastdt[{extra}]'\n")
    assert message.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("fastdt import accelerate", "torch"),
        ("fastdt import Planner", "train"),
        ("fastdt.envs import evaluate", "envs"),
        ("fastdt.models import DecisionTransformer", "torch"),
        ("fastdt.interop.foreign import import_state_dict", "torch"),
        ("fastdt.interop.state_dict import StateDict", "torch"),
        ("fastdt_kernels import causal_attention", "cuda"),
    ],
)
def test_a_documented_import_names_its_missing_extra(python, name, extra):
    assert python(f"from {name}").stderr.endswith(f"pip install 'fastdt[{extra}]'\n")
