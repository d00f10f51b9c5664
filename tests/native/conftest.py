import functools
import runpy
from contextlib import chdir
from dataclasses import replace
from itertools import count
from typing import get_args

import pytest
import torch

from fastdt import Policy
from fastdt.compiler.binary import encode
from fastdt.compiler.ops import Op
from fastdt.compiler.rules import EpisodeRules
from fastdt.interop.program_file import ProgramFile
from fastdt.spec import ActingSpec, ModelSpec
from support.builds import ROOT
from support.models import HUMANOID_FACTS, SPECS
from tests.compiler.random_programs import N_ACTIONS, STATE_SIZE, Generator
from tests.episodes import SMALL, random_checkpoint


@pytest.fixture(scope="session")
def random_programs(tmp_path_factory):
    """Program files and their programs, which between them have every op."""
    spec = ModelSpec((STATE_SIZE,), N_ACTIONS, head="linear")
    rules = EpisodeRules.of(spec, ActingSpec(target_return=1))
    folder, programs, kinds = tmp_path_factory.mktemp("random"), {}, set()
    for seed in count():
        program = Generator(seed).program()
        if new := {type(op) for stage in program.stages.values() for op in stage.ops} - kinds:
            kinds |= new
            file = folder / f"{seed}.fastdt"
            file.write_bytes(ProgramFile("", rules, encode(program)).to_bytes())
            programs[file] = program
        if kinds == set(get_args(Op)):
            return programs


@pytest.fixture(scope="session")
def policy_files(request, tmp_path_factory):
    """Gives a model's program file by its name."""
    folder = tmp_path_factory.mktemp("policies")

    def humanoid():
        file = request.getfixturevalue("test_data") / "dt/humanoid_kzl.ckpt"
        return Policy.load(file, **HUMANOID_FACTS)

    def traced():
        with chdir(folder), torch.random.fork_rng([]):
            torch.manual_seed(0)
            return runpy.run_path(ROOT / "examples/trace_your_own_model.py")["policy"]

    tiny = replace(SMALL, width=8, n_layers=2, context=2, head="gaussian")
    policies = {
        "tiny": lambda: Policy(random_checkpoint(tiny, sample=True)),
        "hopper": lambda: Policy.load(ROOT / "fastdt/bundled/hopper.safetensors"),
        "humanoid": humanoid,
        "atari": lambda: Policy(random_checkpoint(SPECS["atari"])),
        "traced": traced,
    }
    return functools.cache(lambda name: policies[name]().save(folder / f"{name}.fastdt"))
