"""Every kernel compiles for real GPUs, under the oldest supported Triton and the installed one."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from tests.kernels.hazards import overwritten_operands

ROOT = Path(__file__).parents[2]
OLD_TRITON = Path(sys.prefix, "triton-3.6")  # `make test` installs it
ARCHITECTURES = (80, 90)
MAX_SHARED_BYTES = 99 * 1024  # of a block on sm_86 and sm_89; sm_80 and sm_90 have more


def cases():
    models, sizes, precisions = ("gym", "atari", "online_dt", "general_ops"), [1], ["float32"]
    if os.environ.get("FASTDT_THOROUGH"):
        sizes, precisions = [1, 4, 64, 4096], ["float32", "float16", "bfloat16"]
        models += "gtrxl", "coberl", "beams"
    every = [*product(ARCHITECTURES, models, sizes, precisions)]
    every += product(ARCHITECTURES, ["gym"], [4096], ["float32"])
    every += product([90], ["online_dt"], [64], ["float32", "float16"])  # long sums on `wgmma`
    every += product(ARCHITECTURES, ["coberl", "beams"], [1], ["float32"], ["quick"])
    return [":".join(map(str, case)) for case in every]


def needed_stack(kernel):
    """Under Triton 3.6, CUDA's sine and cosine keep an array there, to reduce huge arguments."""
    return 32 if {"sin", "cos"} & set(kernel.get("functions", ())) else 0


@pytest.mark.parametrize("release", ["3.6", "installed"])
def test_kernels_fit_the_gpu(release):
    if release == "3.6" and not OLD_TRITON.is_dir():
        pytest.skip(f"Triton 3.6 is not in {OLD_TRITON}: run `make test`")
    paths = [OLD_TRITON] * (release == "3.6") + [ROOT, ROOT / "kernels"]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.kernels.compile_for", *cases()]
    process = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    kernels = [json.loads(line) for line in process.stdout.splitlines()]

    sources = "".join(file.read_text() for file in (ROOT / "kernels").glob("*/*.py"))
    names = re.findall(r"def (_\w+_kernel)\(", sources)
    compiled = {(kernel["kernel"], kernel["architecture"]) for kernel in kernels}
    assert compiled == set(product(names, ARCHITECTURES))
    assert release != "3.6" or kernels[0]["triton"].startswith("3.6.")
    assert [kernel for kernel in kernels if kernel["spilled"] > needed_stack(kernel)] == []
    assert [kernel for kernel in kernels if kernel["shared"] > MAX_SHARED_BYTES] == []
    assert any(kernel["wgmma"] for kernel in kernels)
    assert [kernel for kernel in kernels if kernel["hazards"]] == []
    # Triton can turn a sum of products into a TF32 product, which would miss the tolerance.
    few_rows = [k for k in kernels if k.get("tile_rows", k.get("tile_queries", 1)) < 16]
    assert [kernel for kernel in few_rows if kernel["tensor_cores"]] == []


@pytest.mark.parametrize(("still_running", "found"), [("0x0", []), ("0x1", ["0010"])])
def test_the_scan_finds_an_operand_that_the_next_iteration_overwrites(still_running, found):
    listing = f"""
.L_x_0:
        /*0010*/      F2FP.F16.F32.PACK_AB R58, R5, R4 ;
        /*0020*/      HGMMA.64x64x16.F32 R24, R56, gdesc[UR4], R24, gsb0 ;
        /*0030*/      WARPGROUP.DEPBAR.LE gsb0, {still_running} ;
        /*0040*/ @!P0 BRA `(.L_x_0) ;
"""
    assert overwritten_operands(listing) == found
