"""Imported checkpoints against d3rlpy itself."""

import json
import pickle
import subprocess
from pathlib import Path

import pytest

from fastdt.interop import load_checkpoint
from tests.interop.recorded import Case

RECORDED = [
    "defaults",
    "script",
    "min_max",
    "global_positions",
    "batch_norm",
    "layer_norm",
    "both_norms",
    "continuous_image",
    "discrete",
    "discrete_simple_positions",
    "discrete_image",
    "atari",
    "min_max_unmasked",
    "global_positions_unmasked",
    "discrete_unmasked",
]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, d3rlpy_python):
    folder = tmp_path_factory.mktemp("d3rlpy")
    command = [d3rlpy_python, "-m", "tests.interop.record_d3rlpy", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert {path.name for path in folder.iterdir()} == set(RECORDED)
    return folder


@pytest.mark.parametrize("name", RECORDED)
def test_takes_the_stateful_wrappers_actions(recorded, name):
    case = Case(recorded / name)
    case.check(case.load())


def test_discrete_actions_are_sampled_by_default(recorded):
    assert load_checkpoint(recorded / "discrete").acting.sample


def test_bare_weights_need_their_configuration(recorded, tmp_path):
    case = Case(recorded / "min_max")
    case.file = recorded / "min_max" / "weights.pt"
    with pytest.raises(ValueError, match="Pass the fact d3rlpy_version"):
        case.load()
    case.facts["d3rlpy_version"] = "2.8.1"
    case.check(case.load())  # params.json lies next to them
    moved = tmp_path / "weights.pt"
    moved.write_bytes(case.file.read_bytes())
    case.file = moved
    with pytest.raises(ValueError, match=r"algo\.save.*params\.json"):
        case.load()
    case.check(case.load(config=recorded / "min_max" / "params.json"))


def test_bare_weights_of_older_releases_attend_to_their_padding(recorded, tmp_path):
    case = Case(recorded / "min_max_unmasked")
    case.file = case.file.with_name("weights.pt")
    case.check(case.load(d3rlpy_version="2.7.0"))
    config = json.loads(case.file.with_name("params.json").read_text())
    del config["config"]["params"]["compile_graph"]  # as before 2.7
    case.check(case.load(config=config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoder_factory": {"type": "simba", "params": {}}}, "encoder 'simba'"),
        ({"observation_scaler": {"type": "tuple", "params": {}}}, "observation_scaler 'tuple'"),
        ({"reward_scaler": {"type": "mine", "params": {}}}, "reward_scaler 'mine'"),
        ({"action_scaler": {"type": "min_max", "params": {}}}, "action_scaler has no minimum"),
        ({"activation_type": "geglu"}, "activation 'geglu'"),
        ({"position_encoding_type": "rotary"}, "position_encoding_type is 'rotary'"),
        ({"num_layers": 5}, "num_layers=5, but the weights have 2"),
        ({"max_timestep": 500}, "max_timestep must be between"),
        ({"encoder_factory": None}, "encoder_factory must map"),
    ],
)
def test_other_options_are_refused_by_name(recorded, tmp_path, changes, message):
    content = pickle.loads((recorded / "min_max" / "model.d3").read_bytes())
    config = json.loads(content["config"])
    config["config"]["params"] |= changes
    (tmp_path / "model.d3").write_bytes(pickle.dumps(content | {"config": json.dumps(config)}))
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path)


def test_a_release_with_another_architecture_is_refused(recorded, tmp_path):
    content = pickle.loads((recorded / "discrete" / "model.d3").read_bytes())
    (tmp_path / "model.d3").write_bytes(pickle.dumps(content | {"version": "2.1.0"}))
    with pytest.raises(ValueError, match=r"d3rlpy 2\.1 wrote it"):
        load_checkpoint(tmp_path)
