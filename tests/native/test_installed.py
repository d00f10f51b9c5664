"""The installed library, as the projects of C and C++ users meet it."""

import functools
import os
import re
import runpy
import shlex
import shutil

import envpool
import numpy as np
import pytest

from fastdt import Policy
from support.builds import ROOT, TOOLCHAIN, built, cmake, configured, launcher, make, run
from support.models import SPECS
from tests.episodes import assert_close, play, random_episode

SIMULATORS = {"hopper": "Hopper-v4", "humanoid": "Humanoid-v4"}
# Emulation is slow, so by default each episode ends there soon after the window has moved.
EMULATED_STEPS = int(os.environ.get("FASTDT_EMULATED_STEPS", 24))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    @functools.cache
    def installed(configuration):
        make(build := configured(configuration), "fastdt", "fastdt_static")
        folder = tmp_path_factory.mktemp("installed")
        cmake("--install", build, "--prefix", folder / "first", "--strip")
        return (folder / "first").rename(folder / "moved")

    return installed


@pytest.fixture(scope="module")
def project(tmp_path_factory, installed):
    @functools.cache
    def project(source, configuration="release"):
        """The build folder of a copy of that project."""
        folder = shutil.copytree(ROOT / source, tmp_path_factory.mktemp("project") / "source")
        options = [TOOLCHAIN] if configuration == "aarch64" else []
        prefix = f"-DCMAKE_PREFIX_PATH={installed(configuration)}"
        cmake("-S", folder, "-B", folder.parent / "build", prefix, *options)
        make(folder.parent / "build")
        return folder.parent / "build"

    return project


@pytest.fixture(scope="module")
def check_episodes(tmp_path_factory, policy_files):
    @functools.cache
    def episode_of(model):
        if model in SIMULATORS:
            return simulated(Policy.load(policy_files(model)), SIMULATORS[model])
        return random_episode(SPECS["atari" if model == "atari" else "gym"], 70)

    def check_episodes(command, model, n_steps=None):
        """An episode, and the start of a second."""
        policy, file = Policy.load(policy_files(model)), tmp_path_factory.mktemp("steps") / "steps"
        expected = []
        with file.open("wb") as stream:
            for length in (n_steps, 3):
                observations, rewards = (each[:length] for each in episode_of(model))
                if observations.dtype != np.uint8:
                    observations = observations.astype(np.float32)
                for obs, reward in zip(observations, np.r_[np.nan, rewards[:-1]], strict=True):
                    stream.write(reward.tobytes() + obs.tobytes())
                policy.reset()
                expected += list(play(policy, (observations, rewards)))
        actions = np.loadtxt(run(*command, policy_files(model), file).splitlines())
        assert len(np.unique(actions)) > 1
        assert_close(actions, expected)

    return check_episodes


def simulated(policy, env_id):
    env = envpool.make_gymnasium(env_id, num_envs=1, seed=0)
    (obs, _), steps, reward, done = env.reset(), [], [None], False
    while not done:
        next_obs, reward, terminated, truncated, _ = env.step(policy.act(obs[0], reward[0])[None])
        steps.append((obs[0], float(reward[0])))
        obs, done = next_obs, terminated[0] or truncated[0]
    return [np.array(column) for column in zip(*steps, strict=True)]


@pytest.mark.parametrize("model", ["hopper", "humanoid", "atari", "traced"])
@pytest.mark.parametrize("configuration", ["release", "aarch64"])
def test_a_c_program_gives_pythons_actions(project, check_episodes, configuration, model):
    command = [*launcher(configuration), project("tests/native/user", configuration) / "play"]
    check_episodes(command, model, EMULATED_STEPS if configuration == "aarch64" else None)


def test_the_static_library_serves_a_c_project(project, check_episodes):
    program = project("tests/native/user") / "play_static"
    assert "libfastdt" not in run("readelf", "--dynamic", program)
    check_episodes([program], "hopper")


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")
@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_pkg_config_gives_the_flags(installed, check_episodes, tmp_path, static):
    (file,) = installed("release").rglob("fastdt.pc")
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", *["--static"] * static, file))
    flags.append("-static" if static else f"-Wl,-rpath,{file.parents[1]}")
    run("cc", "-std=c99", ROOT / "tests/native/user/play.c", *flags, "-o", tmp_path / "play")
    check_episodes([tmp_path / "play"], "hopper")


def test_a_c_project_can_hold_the_source_tree(tmp_path):
    """Compiling it all again would take a minute, so this stops at the build rules."""
    cmake("-S", ROOT / "tests/native/user", "-B", tmp_path, f"-DFASTDT_SOURCE={ROOT}")


@pytest.mark.parametrize("configuration", ["release", "aarch64"])
def test_the_shared_library_is_small_and_keeps_to_itself(installed, configuration):
    (library,) = installed(configuration).rglob("libfastdt.so")
    assert library.stat().st_size < 2e6
    dynamic = run("readelf", "--dynamic", library)
    assert re.search(r"soname: \[libfastdt\.so\.\d+\.\d+\]", dynamic)
    needed = set(re.findall(r"Shared library: \[(ld-linux|[^.]+)", dynamic))
    assert {"libc"} <= needed <= {"libc", "libm", "ld-linux"}

    symbols = run("readelf", "--dyn-syms", "--wide", library)
    exported = re.findall(r"(?:GLOBAL|WEAK|UNIQUE) +\w+ +\d+ (\S+)", symbols)
    header = (installed(configuration) / "include/fastdt.h").read_text()
    assert set(exported) == set(re.findall(r"\b(fastdt_\w+)\(", header))


def test_the_example_runs_its_loop(project, policy_files):
    output = run(project("examples/cpp") / "control_loop", policy_files("hopper"))
    assert output.startswith("1000 steps")


def test_the_example_runs_a_policy_from_robot_logs(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = runpy.run_path(ROOT / "examples/validate_on_robot_logs.py")["file"]
    assert run(project("examples/cpp") / "control_loop", file.resolve()).startswith("1000 steps")


def test_the_tree_builds_the_example_and_the_benchmarks():
    for target in ("control_loop", "c_library", "limits"):
        assert built(target).exists()
