"""Which of the compiled kernels this processor runs."""

import os

from fastdt._engine import instruction_sets


def instruction_set() -> str:
    available = instruction_sets()
    name = os.environ.get("FASTDT_ISA") or available[0]
    if name not in available:
        raise ValueError(f"FASTDT_ISA is {name!r}, but this processor runs {', '.join(available)}")
    return name
