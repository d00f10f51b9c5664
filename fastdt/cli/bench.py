"""`fastdt bench`"""

import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from fastdt._util.extras import is_installed
from fastdt.cli import options
from fastdt.cli.output import HOW_TO_COMPARE, print_json, print_latencies
from fastdt.comparison import largest_action_difference, time_policy, with_any_target
from fastdt.engines import INTEGER_PRECISIONS, EngineOptions
from fastdt.policy import Policy
from fastdt.spec import CompiledSpec, ModelSpec


def run(
    source: options.Source,
    steps: Annotated[
        int | None, options.whole(1, help="Timed in each row: 300, or 30 if they are planned.")
    ] = None,
    pause_ms: Annotated[
        float, typer.Option(min=0, max=60_000, help="The sleep between paced steps.")
    ] = 2.0,
    num_envs: Annotated[int | None, options.whole(1, help="Time a batch.")] = None,
    gpu: Annotated[
        str | None, typer.Option(help="The GPU to time as well. By default cuda, if there is one.")
    ] = None,
    threads: options.Threads = 1,
    precision: options.PrecisionName = "float32",
    fact: options.Fact = None,
    facts_file: options.FactsFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Time a checkpoint's steps on this machine, beside plain PyTorch if that is installed."""
    checkpoint = with_any_target(options.open_checkpoint(source, facts_file, fact))
    compares = is_installed("torch")
    if gpu is not None and not EngineOptions(gpu).on_gpu:
        raise ValueError(f"--gpu must be cuda or cuda:<index>, not {gpu!r}")
    if gpu is None and compares:
        gpu = _default_gpu()
    # Each row has a device and a precision. Only a GPU has float16, and only a CPU integers.
    cpu_precision = "float32" if gpu and precision == "float16" else precision
    gpu_precision = "float32" if precision in INTEGER_PRECISIONS else precision
    setups: dict[str, dict[str, Any]] = {"fastdt": {"device": "cpu", "precision": cpu_precision}}
    if gpu:
        setups["fastdt_gpu"] = {"device": gpu, "precision": gpu_precision}
    engines: dict[str, dict[str, Any]] = {}
    for name, setup in setups.items():
        kernels = Policy(checkpoint, num_envs=num_envs, threads=threads, **setup).kernels
        difference = largest_action_difference(checkpoint, **setup) if compares else None
        engines[name] = setup | {"kernels": kernels, "largest_difference": difference}

    # Planning is slow, and in plain PyTorch, which has no cache, one plan can take minutes.
    steps = steps or (30 if checkpoint.plans else 300)
    # Of a traced model there is no PyTorch code to time.
    if compares and isinstance(checkpoint.model, ModelSpec):
        setups["pytorch"] = {"device": "reference"}
    results = {
        name: time_policy(checkpoint, steps, pause_ms / 1000, num_envs, threads=threads, **setup)
        for name, setup in setups.items()
    }
    if baseline := results.get("pytorch"):
        for name, engine in engines.items():
            engine["speedup"] = {
                key: baseline[key].p50 / results[name][key].p50 for key in baseline
            }

    if as_json:
        latencies = {name: {key: asdict(row[key]) for key in row} for name, row in results.items()}
        conditions = {"threads": threads, "num_envs": num_envs, "pause_ms": pause_ms}
        on_gpu = {"gpu": engines.get("fastdt_gpu")}
        print_json({"latency_us": latencies} | engines["fastdt"] | conditions | on_gpu)
        return
    labels = {"paced": f"{pause_ms:g} ms between calls", "back_to_back": "back to back"}
    note = "; pytorch runs on the CPU" if baseline else ""
    print(f"threads={threads}, num_envs={num_envs or 1}{note}\n")
    print_latencies(
        {f"{name}, {labels[key]}": results[name][key] for key in labels for name in results}
    )
    outputs = "logits" if checkpoint.plans or checkpoint.model.head == "categorical" else "actions"
    source = "NumPy" if isinstance(checkpoint.model, CompiledSpec) else "PyTorch"
    for name, engine in engines.items():
        print(f"\n{name}: {engine['device']}, {engine['kernels']}, {engine['precision']}")
        if speedup := engine.get("speedup"):
            print("speed-up: " + ", ".join(f"{speedup[key]:.1f}x {labels[key]}" for key in labels))
        if (difference := engine["largest_difference"]) is not None:
            print(f"largest difference from {source}'s {outputs}: {difference:.1e}")
    if not compares:
        print(f"\n{HOW_TO_COMPARE}")


def _default_gpu() -> str | None:
    """Leaves out a GPU that the engine cannot use, so that the CPU is still timed."""
    import torch

    from fastdt.engines.cuda.gpu import find_device

    if not torch.cuda.is_available():
        return None
    try:
        find_device("cuda")
    except (ValueError, ModuleNotFoundError) as error:
        print(f"not timing the GPU: {error}", file=sys.stderr)
        return None
    return "cuda"
