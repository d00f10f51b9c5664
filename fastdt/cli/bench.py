"""`fastdt bench`"""

import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from fastdt._util.extras import is_installed
from fastdt.cli import options
from fastdt.cli.output import print_json, print_latencies
from fastdt.engines import EngineOptions
from fastdt.latency import largest_action_difference, measure, synthetic_inputs
from fastdt.policy import Policy

HOW_TO_COMPARE = "To compare with plain PyTorch, install it: pip install 'fastdt[torch]'"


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
    checkpoint = options.open_checkpoint(source, facts_file, fact)
    model = checkpoint.model
    compares = is_installed("torch")
    # Plans are slow, and without a cache each takes seconds or minutes.
    default_steps = 30 if checkpoint.plans else 300
    baseline = {"pytorch": ("reference", "float32")} if compares and not checkpoint.plans else {}
    if model.return_token:
        target = checkpoint.acting.target_return or checkpoint.acting.return_scale
        checkpoint = replace(checkpoint, acting=replace(checkpoint.acting, target_return=target))

    if gpu is not None and not EngineOptions(gpu).on_gpu:
        raise ValueError(f"--gpu must be cuda or cuda:<index>, not {gpu!r}")
    if gpu is None and compares:
        gpu = _default_gpu()
    # A device and a precision for each row. Only a GPU has float16.
    setups = {"fastdt": ("cpu", "float32" if gpu and precision == "float16" else precision)}
    if gpu:
        setups["fastdt_gpu"] = gpu, precision
    setups |= baseline

    def settings(name: str) -> dict[str, Any]:
        return dict(zip(("device", "precision"), setups[name], strict=True))

    def load(name: str) -> Policy:
        return Policy(checkpoint, num_envs=num_envs, threads=threads, **settings(name))

    engines: dict[str, dict[str, Any]] = {
        name: settings(name)
        | {
            "kernels": load(name).kernels,
            "largest_difference": (
                largest_action_difference(checkpoint, **settings(name)) if compares else None
            ),
        }
        for name in setups
        if name not in baseline
    }

    pacings = {"paced": pause_ms / 1000, "back_to_back": 0.0}
    inputs = synthetic_inputs(checkpoint, num_envs)
    results = {
        name: {
            pacing: measure(load(name).act, inputs, model.context, steps or default_steps, pause)
            for pacing, pause in pacings.items()
        }
        for name in setups
    }
    for name, engine in engines.items() if baseline else ():
        engine["speedup"] = {
            key: results["pytorch"][key].p50 / results[name][key].p50 for key in pacings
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
    outputs = "logits" if checkpoint.plans or model.head == "categorical" else "actions"
    for name, engine in engines.items():
        print(f"\n{name}: {engine['device']}, {engine['kernels']}, {engine['precision']}")
        if speedup := engine.get("speedup"):
            print("speed-up: " + ", ".join(f"{speedup[key]:.1f}x {labels[key]}" for key in labels))
        if (difference := engine["largest_difference"]) is not None:
            print(f"largest difference from PyTorch's {outputs}: {difference:.1e}")
    if not compares:
        print(f"\n{HOW_TO_COMPARE}")


def _default_gpu() -> str | None:
    """A GPU that the engine cannot use must not cost the user the CPU's figures."""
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
