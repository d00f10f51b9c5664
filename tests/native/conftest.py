from itertools import count
from typing import get_args

import pytest

from fastdt.compiler.binary import encode
from fastdt.compiler.ops import Op
from fastdt.compiler.rules import EpisodeRules
from fastdt.interop.program_file import ProgramFile
from fastdt.spec import ActingSpec, ModelSpec
from tests.compiler.random_programs import N_ACTIONS, STATE_SIZE, Generator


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
