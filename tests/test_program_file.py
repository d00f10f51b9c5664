"""The file for the C library, as Python writes and reads it. tests/native runs it from C."""

import struct
from dataclasses import replace

import numpy as np
import pytest

from fastdt import Policy
from fastdt.cli import main
from fastdt.compiler.binary import decode
from fastdt.interop.program_file import ProgramFile
from tests.episodes import (
    MEMORY_VARIANTS,
    SMALL,
    VARIANTS,
    assert_close,
    play,
    random_checkpoint,
    random_episode,
)
from tests.planning.models import tiny as tiny_planner

ALL = VARIANTS | MEMORY_VARIANTS


def fastdt(*arguments):
    with pytest.raises(SystemExit) as exited:
        main(list(map(str, arguments)))
    return exited.value.code or 0


@pytest.fixture
def file(tmp_path):
    return Policy(random_checkpoint()).save(tmp_path / "policy.fastdt")


@pytest.mark.parametrize("variant", ALL)
def test_it_acts_exactly_as_its_source(tmp_path, variant):
    source = Policy(random_checkpoint(replace(ALL[variant], reward_head=True), env_id="Hopper-v4"))
    loaded = Policy.load(source.save(tmp_path / "policy.fastdt"))
    episode = random_episode(ALL[variant], 12)._replace(rewards=[1, None] * 6)
    assert_close(play(loaded, episode), play(source, episode), 0)
    assert loaded.checkpoint.acting == source.checkpoint.acting
    assert loaded.checkpoint.model.history_steps == ALL[variant].history_steps


def test_commands_write_it_and_take_it(tmp_path):
    source = random_checkpoint(VARIANTS["sliding"]).save(tmp_path / "source")
    file, names = tmp_path / "a.fastdt", '--fact=action_names=["x", "y", "z"]'
    assert fastdt("convert", source, file, "--target=5", names) == 0
    assert "--overwrite" in fastdt("convert", source, file)
    assert fastdt("convert", file, tmp_path / "back") == 0
    assert fastdt("convert", tmp_path / "back", tmp_path / "b", "--to=program") == 0
    assert (tmp_path / "b/policy.fastdt").read_bytes() == file.read_bytes()
    acting = Policy.load(file.rename(tmp_path / "renamed")).checkpoint.acting
    assert (acting.target_return, acting.action_names) == (5, ("x", "y", "z"))
    for command in (["inspect"], ["check"], ["bench", "--steps=3"]):
        assert fastdt(*command, tmp_path / "b") == 0
        assert fastdt(*command, tmp_path / "renamed") == 0


def test_what_is_compiled_in_cannot_change(file):
    for facts in ({"attention": "sliding"}, {"context": SMALL.context + 1}):
        with pytest.raises(ValueError, match="compiled"):
            Policy.load(file, **facts)


def test_a_planner_has_none(tmp_path):
    with pytest.raises(ValueError, match="only in Python"):
        Policy(tiny_planner()).save(tmp_path / "policy.fastdt")
    assert not list(tmp_path.iterdir())


def test_any_damage_is_refused(file):
    data, rng = file.read_bytes(), np.random.default_rng(0)
    for place in [
        *range(24),
        *range(len(data) - 20, len(data)),
        *rng.integers(len(data), size=100),
    ]:
        flipped = bytearray(data)
        flipped[place] ^= 1 << rng.integers(8)
        for damaged in (flipped, data[:place], data + data[place:]):
            file.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|not a program file|format version"):
                Policy.load(file)


def test_a_newer_version_says_so(file):
    data = file.read_bytes()
    file.write_bytes(data[:8] + struct.pack("<i", 2) + data[12:])
    with pytest.raises(ValueError, match=r"version 2.*upgrade fastdt"):
        Policy.load(file)


@pytest.mark.parametrize(
    "change", [{"specs": "[]"}, {"specs": "{"}, {"specs": "{}"}, {"program": b"fastdt"}]
)
def test_wrong_contents_under_a_right_checksum_are_refused(file, change):
    file.write_bytes(replace(decode(file.read_bytes(), ProgramFile), **change).to_bytes())
    with pytest.raises(ValueError, match=f"cannot load {file}"):
        Policy.load(file)
