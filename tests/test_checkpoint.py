import json
import os
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdt import Policy
from tests.episodes import VARIANTS, assert_close, play, random_checkpoint, random_episode

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def saved(tmp_path):
    return random_checkpoint().save(tmp_path)


def rewrite(file, edit):
    with safetensors.safe_open(file, "numpy") as stored:
        header = json.loads(stored.metadata()["fastdt"])
    weights = safetensors.numpy.load_file(file)
    edit(header, weights)
    safetensors.numpy.save_file(weights, file, {"fastdt": json.dumps(header)})


@pytest.mark.parametrize("variant", VARIANTS)
def test_everything_survives_saving(tmp_path, variant):
    checkpoint = random_checkpoint(VARIANTS[variant], env_id="Ĥopper-v4", action_low=[-1, 0, 0.1])
    Policy(checkpoint).save(tmp_path / "new" / "folder")
    loaded = Policy.load(tmp_path / "new" / "folder").checkpoint
    assert (loaded.model, loaded.acting) == (checkpoint.model, checkpoint.acting)
    np.testing.assert_equal(loaded.weights, checkpoint.weights)


def test_an_onnx_name_is_sent_to_convert(tmp_path):
    with pytest.raises(ValueError, match="fastdt convert"):
        Policy(random_checkpoint()).save(tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_is_one_file_under_any_name(tmp_path):
    file = Policy(random_checkpoint()).save(tmp_path / "walker.safetensors")
    assert list(tmp_path.iterdir()) == [tmp_path / "walker.safetensors"] == [file]
    assert Policy.load(str(file.rename(tmp_path / "walker"))).checkpoint.model.width == 32


@pytest.mark.parametrize(
    "name",
    [
        *(f"checkpoint_v{version}.safetensors" for version in (1, 2, 3, 4)),
        *("trajectory_v1.safetensors", "traced_v3.safetensors", "program_v1.fastdt"),
    ],
)
@pytest.mark.parametrize("saved_again", [False, True])
def test_every_version_keeps_opening(tmp_path, name, saved_again):
    recorded = json.loads((STORED / name).with_suffix(".json").read_text())
    policy = Policy.load(STORED / name)
    if saved_again:
        policy = Policy.load(policy.save(tmp_path))
    episode = recorded["observations"], recorded["rewards"]
    assert_close(play(policy, episode), recorded["actions"])


def test_overrides_and_the_target_are_saved(saved, tmp_path):
    policy = Policy.load(
        saved, attention="sliding", context=3, action_high=np.array([np.inf, 0, 1])
    )
    policy.reset(target_return=7)
    again = Policy.load(policy.save(tmp_path / "again"))
    assert (again.checkpoint.model.attention, again.checkpoint.acting.target_return) == (
        "sliding",
        7,
    )
    assert_close(play(again, random_episode()), play(policy, random_episode()), 1e-5)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        random_checkpoint(seed=1).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"policy\.safetensors.*truncated"):
        Policy.load(saved.parent)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, _: header.update(format_version=5), "format version 5.*upgrade"),
        (lambda header, _: header.pop("acting"), "damaged.*acting"),
        (lambda header, _: header["model"].update(width=64), "the model needs float32 of shape"),
        (lambda header, _: header["model"].update(n_layers=4), "missing: blocks.3"),
        (lambda header, _: header["model"].update(n_layers=2), "not part of this model: blocks.2"),
        (lambda header, _: header["model"].update(rotary=True), "wrong fields.*rotary"),
        (lambda header, _: header["model"].pop("n_heads"), "lacks n_heads"),
        (lambda header, _: header["acting"].pop("state_low"), "lacks state_low"),
        (lambda _, weights: weights["head.bias"].fill(np.nan), "head.bias holds NaN"),
    ],
)
def test_a_mismatched_file_is_refused(saved, edit, message):
    rewrite(saved, edit)
    with pytest.raises(ValueError, match=message):
        Policy.load(saved)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-1, 40)
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.data())
def test_any_header_loads_or_is_refused(tmp_path, data):
    def edit(header, weights):
        section = header[data.draw(st.sampled_from(["model", "acting"]))]
        section[data.draw(st.sampled_from(sorted(section)))] = data.draw(JSON_VALUES)

    file = random_checkpoint().save(tmp_path)
    rewrite(file, edit)
    with suppress(ValueError):
        assert np.isfinite(Policy.load(file, target_return=1).act(np.zeros(5))).all()


@pytest.mark.parametrize(
    ("facts", "error", "message"),
    [
        ({"n_heads": 4}, ValueError, "n_heads=4 contradicts the checkpoint's 2"),
        ({"contxt": 4}, TypeError, "did you mean context"),
        ({"attention": "rolling"}, ValueError, "attention must be one of"),
    ],
)
def test_a_wrong_fact_is_refused(saved, facts, error, message):
    with pytest.raises(error, match=message):
        Policy.load(saved, **facts)


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        Policy.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"holds none of policy\.safetensors"):
        Policy.load(tmp_path)


def test_a_huge_stated_observation_is_refused_in_little_memory():
    checkpoint = random_checkpoint()
    huge = replace(checkpoint.model, state_shape=(2**24,))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"embed_state.* of shape"):
            replace(checkpoint, model=huge)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
