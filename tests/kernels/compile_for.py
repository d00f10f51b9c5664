"""Compiles every launch of some policies for a GPU that need not be there.

    python -m tests.kernels.compile_for 90:gym:1:float32 80:atari:4096:bfloat16

A case that ends in `:quick` skips launches that differ from earlier ones in their sizes alone.
It prints a line of JSON for each kernel. It needs a process of its own, without the interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace
from typing import get_args

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastdt.compiler import compile_policy, ops
from fastdt.engines.cuda.network import PolicyNetwork
from fastdt.engines.cuda.tokens import TokenNetwork
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec
from fastdt_kernels import append_to_cache, causal_attention
from fastdt_kernels.beams import Pool
from fastdt_kernels.elementwise import elementwise
from fastdt_kernels.history import delay, scan
from fastdt_kernels.indexing import gather, lookup
from fastdt_kernels.reduce import reduce
from fastdt_kernels.slot_attention import slot_attention
from fastdt_kernels.timeline import Timeline, position
from fastdt_kernels.upload import upload
from support.models import SPECS
from tests.episodes import GTRXL, MEMORY_VARIANTS, VARIANTS
from tests.kernels.hazards import overwritten_operands
from tests.planning.models import tiny

# Two layers of the GTrXL paper's model launch all that its twelve do.
_GTRXL = replace(GTRXL, width=256, n_layers=2, n_heads=4, context=513)
MODELS = VARIANTS | MEMORY_VARIANTS | SPECS
MODELS |= {"gtrxl": _GTRXL, "coberl": replace(_GTRXL, lstm=True, span_ramp=32, action_token=True)}


def launch_beams(n, precision):
    """Two layers of the Trajectory Transformer paper's model, on Hopper's dimensions."""
    checkpoint = tiny(state_shape=(11,), n_actions=3, width=128, context=10, bins=100)
    with torch.device("meta"):
        pool, dtype = Pool(1, 256, 160, n), getattr(torch, precision)
        network = TokenNetwork(checkpoint, pool, torch.device("meta"), dtype)
        network.extend(torch.empty(n, 5, dtype=torch.int64), torch.empty(n, 100))


def launch_general_ops(n, precision):
    """The kernels that serve traced models, at a width of 128 with 20 steps of 3 tokens."""
    with torch.device("meta"):
        x, steps = torch.empty(3 * n, 128), torch.empty(2, n, dtype=torch.int64)
        column, row, history = x[:, :1], x[0], torch.empty(n, 63, 128)
        slots, table = torch.empty(n, 3, dtype=torch.int64), torch.empty(4, 60, 60)
        cache = torch.empty(n, 63, 2, 4, 32, dtype=getattr(torch, precision))
        for function in get_args(ops.Unary):
            elementwise(x, [(function, None)])
        binary = [*get_args(ops.Binary), "gate"]
        elementwise(x, list(zip(binary, cycle([x, column, row]))))
        reduce(x, 4, "sum")
        reduce(torch.empty(n, 5000), 1, "max")
        gather(x, row.int(), row)
        lookup(column, torch.empty(1000, 128))
        for kind, prefix in (("timestep", False), ("is_known", True)):
            position(steps, Timeline(3, 18, 20, True, False, 1, prefix), kind, x.device, prefix)
        delay(x, 2, slots, history)
        scan(x, x, slots, history)
        slot_attention(x, cache, *steps.int(), table, table, x)


def launch_everything(model, n, precision):
    if model == "general_ops":
        return launch_general_ops(n, precision)
    if model == "beams":
        return launch_beams(n, precision)
    spec, dtype = MODELS[model], getattr(torch, precision)
    program = compile_policy(spec, untrained(spec, ActingSpec()).weights, fewest_ops=True)
    with torch.device("meta"):
        network = PolicyNetwork(program, n, torch.device("meta"), dtype)
        steps = torch.empty(2, n, dtype=torch.int64)
        inputs, outputs = torch.empty(n, program.n_inputs), torch.empty(n, program.outputs.width)
        network.step(steps, inputs, outputs, steps_copy=steps)
        if network.rebuilds:
            network.rebuild(steps)
        if model == "gym":  # the launches that only other codebases make
            cache = torch.empty(n, 64, *program.caches[0][:2], dtype=dtype)
            upload(inputs, inputs.device)
            append_to_cache(cache, cache[:, :3], steps[0], cache_rows=steps[0])
            causal_attention(cache, cache, cache, window=7, tokens_per_step=3)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin.name]
        listing = "wgmma" in kernel.asm["ptx"] and subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "registers": registers,
        "spilled": stack,
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "wgmma": bool(listing),
        "hazards": overwritten_operands(listing) if listing else [],
    }


def main(*cases):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: int(architecture),  # Triton keeps a target for each
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", int(architecture), 32),
        )
    )
    run, seen, forms = triton.JITFunction.run, set(), set()

    def compile_only(function, /, *arguments, grid, warmup, **options):
        named = dict(zip(function.arg_names, arguments, strict=False)) | options
        form = architecture, function.__name__, tuple(x is None for x in named.values())
        if quick and form in forms:
            return
        forms.add(form)
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            shown = "tile_|n_(in|out|parts)|functions"
            sizes = {key: x for key, x in named.items() if re.match(shown, key)}
            facts = {"triton": triton.__version__, "case": case, "kernel": kernel.name}
            facts["architecture"] = int(re.search(r"\.target sm_(\d+)", kernel.asm["ptx"])[1])
            print(json.dumps(facts | resources(kernel) | sizes), flush=True)

    triton.JITFunction.run = compile_only
    for case in cases:
        architecture, model, n, precision, *quick = case.split(":")
        launch_everything(model, int(n), precision)


if __name__ == "__main__":
    main(*sys.argv[1:])
