"""The ways in which users and forks wrap, nest and rename the same weights."""

import argparse
import collections
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from fastdt import Policy
from fastdt.interop import load_checkpoint
from fastdt.interop.foreign import import_state_dict
from tests.test_interop import KZL_FACTS, assert_acts_like, kzl_state_dict, transformers_model


@pytest.fixture(scope="module")
def weights():
    return kzl_state_dict(transformers_model())


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(content, **facts):
        torch.save(content, tmp_path / "model.pt")
        return load_checkpoint(tmp_path / "model.pt", **KZL_FACTS | facts)

    return saved_and_loaded


def prefixed(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def assert_holds(checkpoint, weights):
    expected = import_state_dict(weights, **KZL_FACTS)
    assert (checkpoint.model, checkpoint.acting) == (expected.model, expected.acting)
    np.testing.assert_equal(checkpoint.weights, expected.weights)


def training_state(weights):
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([parameter])
    parameter.sum().backward()
    optimizer.step()
    return {
        "state_dict": weights,
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(out=Path("runs"), rate=1e-4),
        "best_return": np.float64(3),
        "log": collections.defaultdict(list, loss=[np.float32(1)]),
        "numpy_rng": np.random.get_state(),
        "torch_rng": torch.get_rng_state(),
    }


WRAPPERS = {
    "compiled_parallel": lambda w: prefixed("module._orig_mod.", w),
    "compiled_in_part": lambda w: {
        name.replace("transformer.", "transformer._orig_mod."): w[name] for name in w
    },
    "lightning": lambda w: {"epoch": 3, "state_dict": prefixed("model.", w)},
    "nested_twice": lambda w: {"agent": {"policy": w, "critic": {"weight": torch.ones(2)}}},
    "beside_numbers": lambda w: w | {"epoch": 3},
    "training_state": training_state,
    "parameters": lambda w: {name: torch.nn.Parameter(w[name]) for name in w},
    "float64": lambda w: {name: w[name].double() for name in w},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_are_seen_through(load, weights, wrapper):
    assert_holds(load(WRAPPERS[wrapper](weights)), weights)


def test_tensors_saved_on_a_gpu(load, weights, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    assert_holds(load(weights), weights)
    assert b"cuda:3" in (tmp_path / "model.pt").read_bytes()


def test_an_import_shares_no_memory_with_the_model(weights):
    ours = import_state_dict(weights, **KZL_FACTS).weights.values()
    assert not any(np.shares_memory(a, b.numpy()) for a in ours for b in weights.values())


def test_one_of_several_models_must_be_chosen(load, weights):
    average = {name: weight / 2 for name, weight in weights.items()}
    content = {"model": weights, "ema": {"shadow": average}}
    with pytest.raises(ValueError, match="entry='model' or entry='ema/shadow'"):
        load(content)
    assert_holds(load(content, entry="ema/shadow"), average)

    content = prefixed("model.", weights) | prefixed("ema.", average)
    with pytest.raises(ValueError, match=r"unknown: model\.embed_action"):
        load(content)
    assert_holds(load(content, rename={r"^ema\.": None}), weights)


def test_a_fork_with_other_names_and_options(load):
    model = transformers_model(layer_norm_epsilon=0.1)
    fork = {
        name.replace("transformer.h.", "layers.").replace("embed_return", "rtg_in"): weight
        for name, weight in kzl_state_dict(model).items()
    } | {"value_head.weight": torch.ones(1, 32)}
    with pytest.raises(ValueError, match=r"embed_return\.weight is missing"):
        load(fork)
    rename = {r"^layers\.": "transformer.h.", "rtg_in": "embed_return", "^value_head": None}
    assert_acts_like(model, Policy(load(fork, rename=rename, spec={"norm_eps": 0.1})))


def test_the_codebase_can_be_named_where_the_weights_are_alike(load, weights):
    checkpoint = load(weights, codebase="online_dt", action_low=-0.5, action_high=0.5)
    assert checkpoint.model.n_timesteps == 0 and checkpoint.acting.feed_back_clipped


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"rename": {"embed_action": "embed_state"}}, "would both be named embed_state"),
        ({"rename": {"(": "x"}}, "rename cannot use '\\('"),
        ({"rename": ["a", "b"]}, "rename must map"),
        ({"spec": {"norm_epsilon": 1}}, "did you mean norm_eps"),
        ({"spec": {"post_norm": True}}, "not part of this model: final_norm"),
        ({"spec": 3}, "spec must map"),
        ({"entry": "ema"}, "entry 'ema' does not hold"),
        ({"codebase": "mine"}, "codebase must be one of"),
        ({"max_action": 2}, "max_action has no meaning"),
        ({"config": {}}, "config has no meaning"),
        ({"padded_context": 8}, "padded_context=8 contradicts"),
    ],
)
def test_a_fact_that_cannot_apply_is_refused(load, weights, facts, message):
    with pytest.raises(ValueError, match=message):
        load(weights, **facts)


def test_a_small_file_cannot_claim_a_huge_weight(load, weights):
    with pytest.raises(ValueError, match=r"embed_timestep\.weight does not hold a value for each"):
        load(weights | {"embed_timestep.weight": torch.ones(1).expand(2**34, 32)})


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def torch_bytes(content, file):
    torch.save(content, file)
    return file.read_bytes()


def write_torchscript(file):
    """Today's torch writes none. Such an archive is known by its constants."""
    torch.save({}, file)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("model/constants.pkl", pickle.dumps(()))


WRITERS = {
    "module": lambda file: torch.save(torch.nn.Linear(1, 1), file),
    "newer_protocol": lambda file: torch.save({"model": Trap()}, file, pickle_protocol=4),
    "plain_pickle": lambda file: file.write_bytes(pickle.dumps(Trap())),
    "old_plain_pickle": lambda file: file.write_bytes(pickle.dumps(Trap(), 2)),
    "d3_outside": lambda file: file.write_bytes(pickle.dumps({"torch": Trap()})),
    "d3_inside": lambda file: file.write_bytes(pickle.dumps({"torch": torch_bytes(Trap(), file)})),
    "torchscript": write_torchscript,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_code_is_refused_with_the_line_that_saves_safely(tmp_path, monkeypatch, writer):
    monkeypatch.chdir(tmp_path)
    WRITERS[writer](tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"torch\.save\(model\.state_dict\(\), path\)"):
        load_checkpoint(tmp_path)
    assert not Path("ran").exists()


def test_what_the_application_allows_torch_neither_applies_nor_changes(load, weights):
    allowed = [np.dtype, np.ndarray, torch.nn.Linear]
    with torch.serialization.safe_globals(allowed):
        before = set(torch.serialization.get_safe_globals())
        assert_holds(load({"model": weights, "mean": np.zeros(5)}), weights)
        with pytest.raises(ValueError, match=r"would run torch\.nn\.modules\.linear\.Linear"):
            load(torch.nn.Linear(1, 1))
        assert set(torch.serialization.get_safe_globals()) == before
