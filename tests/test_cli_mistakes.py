"""Mistakes that any command can meet."""

from importlib.metadata import version

import numpy as np
import pytest

from tests.episodes import VARIANTS, random_checkpoint
from tests.training.runs import TINY_FLAGS, random_data


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evl", "Did you mean 'eval'"),
        ("train data", "'--out' (see fastdt train --help)"),
        ("learn her --out run --step 5", "--steps"),
        ("demo --steps 1k", "'--steps'"),
        ("demo --steps 1", "'--steps': it must be at least 2"),
        ("check . --episodes 1e5", "at most 10,000"),
        ("train data --out run --steps 1.5", "'1.5' is not a whole number"),
        ("-- collect random --episodes 1 --out data", "give the environment (--env)"),
        ("eval . --seed 1e17", "'1e17' is not a whole number"),
        ("inspect ~no-such-user/data", "Is a / missing"),
        ("eval . --env Hopper-v4 --env-option xml_file=absent.xml", "absent.xml"),
        ("collect ./policy:act --env CartPole-v1 --episodes 1 --out data", "./policy.py:act"),
        ("collect random --episodes 1 --out data", "give the environment (--env)"),
        ("eval . --env gymnasium:Hopper-v2", "gymnasium-robotics"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_mistake_is_one_line(fastdt, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(random_checkpoint().save(tmp_path).parent)
    output = fastdt(*arguments.split())
    assert output.startswith("error: ") and message in output and "\n" not in output


@pytest.mark.parametrize(
    ("command", "actions", "ending"),
    [
        ("inspect", "actions", "discrete=False (here, use --data-option discrete=VALUE)"),
        ("train --out run", "actions", "discrete=False (here, use --discrete or --no-discrete)"),
        ("inspect", "torques", "'actions'} (here, use --rename)"),
        ("inspect --rename=rewards=null", "torques", "'actions'}"),
    ],
)
def test_advice_names_the_commands_flag(fastdt, tmp_path, monkeypatch, command, actions, ending):
    monkeypatch.chdir(tmp_path)
    steps = np.arange(8.0)
    arrays = {"observations": steps[:, None], "rewards": steps, "terminals": steps == 7}
    np.savez("data.npz", **arrays, **{actions: steps % 2})
    assert fastdt(*command.split(), "data.npz").endswith(ending)


@pytest.mark.parametrize("twelve", ["1.2e1", "1_2", "12.0"])
def test_whole_numbers_as_people_type_them(fastdt, tmp_path, twelve):
    random_data().save(data := tmp_path / "data")
    run = "--out", tmp_path / "run", *TINY_FLAGS, "--steps", twelve
    assert "12 updates" in fastdt("train", data, *run)
    assert "12 episodes" in fastdt("eval", run[1], "--env=Pendulum-v1", "--episodes", twelve)


def test_help_is_no_mistake(fastdt, capsys):
    assert "Usage" in fastdt("learn", "--help")
    assert fastdt() == 2 and "Usage" in capsys.readouterr().out


def test_the_version(fastdt):
    assert fastdt("--version") == f"fastdt {version('fastdt')}\n"


def test_a_path_may_begin_with_a_tilde(fastdt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(random_checkpoint(VARIANTS["gym"]).save(tmp_path / "run").parent)
    (tmp_path / "facts.json").write_text('{"env_id": "Hopper-v4"}')
    flags = "--facts=~/facts.json --plot=~/plot.svg --env-option=max_episode_steps=2 --episodes=1"
    fastdt("eval", ".", "--targets=1", *flags.split())
    assert (tmp_path / "plot.svg").exists()
