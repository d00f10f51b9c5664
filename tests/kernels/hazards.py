"""Finds a race that Triton 3.6 can compile into a kernel for Hopper.

A `wgmma` runs asynchronously, and may take its left operand from four registers. Nothing may write
those until a wait has retired the product. Neither the interpreter nor a sanitizer sees that.
"""

import re
from typing import NamedTuple

_LINE = re.compile(
    r"^(?P<label>\.L_x_\d+):|/\*(?P<address>[0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(?P<text>[^;\n]+);", re.M
)


class Instruction(NamedTuple):
    address: str
    opcode: str
    operands: list[str]


def _in_execution_order(listing):
    """The instructions of `nvdisasm`'s listing, with every loop taken twice."""
    program, labels = [], {}
    for line in _LINE.finditer(listing):
        if line["label"]:
            labels[line["label"]] = len(program)
        else:
            opcode, _, operands = line["text"].strip().partition(" ")
            program.append(Instruction(line["address"], opcode, operands.split(", ")))
    for index, instruction in enumerate(program):
        yield instruction
        if instruction.opcode.startswith("BRA"):
            target = re.search(r"\.L_x_\d+", instruction.operands[-1])[0]
            yield from program[labels[target] : index]  # nothing, if the branch goes forwards


def _registers(operand, count):
    first = re.match(r"R(\d+)", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def _n_written(opcode):
    """How many registers an instruction writes, from its first operand on."""
    if opcode.startswith("LDSM"):
        return int(opcode[-1]) if opcode[-2:] in (".2", ".4") else 1
    return 4 if ".128" in opcode else 2 if re.search(r"\.(64|WIDE)", opcode) else 1


def overwritten_operands(listing):
    """The addresses of the instructions that write a register which a `wgmma` may be reading."""
    committed, uncommitted, found = [], set(), set()
    for address, opcode, operands in _in_execution_order(listing):
        if opcode.startswith("HGMMA"):
            uncommitted |= _registers(operands[1], 4)
            if "gsb0" in operands[-1]:  # this ends a group
                committed, uncommitted = [*committed, uncommitted], set()
        elif opcode.startswith("WARPGROUP.DEPBAR"):  # this waits for all but the newest groups
            committed = committed[max(len(committed) - int(operands[1], 16), 0) :]
        elif _registers(operands[0], _n_written(opcode)) & uncommitted.union(*committed):
            found.add(address)
    return sorted(found)
