"""`fastdt collect`"""

import sys
import time
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Annotated, cast

import typer

from fastdt._util.files import reserve
from fastdt.cli import inspect, options
from fastdt.cli.output import print_json
from fastdt.engines import Precision
from fastdt.policy import Policy


def run(
    source: Annotated[
        str,
        typer.Argument(
            metavar="POLICY",
            help="A checkpoint, 'random', or your own function as module:name or file.py:name.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The file to write: a buffer, whatever its suffix.")],
    env: options.Env = None,
    episodes: Annotated[int | None, options.whole(1, help="How many to play.")] = None,
    steps: Annotated[
        int | None, options.whole(1, help="Or begin episodes until there are this many steps.")
    ] = None,
    seed: options.Seed = 0,
    target_return: options.TargetReturn = None,
    env_option: options.EnvOption = None,
    fact: options.Fact = None,
    facts_file: options.FactsFile = None,
    num_envs: Annotated[int, options.whole(1, help="Episodes played at once.")] = 32,
    device: options.Device = "cpu",
    threads: options.Threads = 1,
    precision: options.PrecisionName = "float32",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Play whole episodes and save them as a dataset."""
    from fastdt.data.summary import summarize_dataset
    from fastdt.envs import make_envs
    from fastdt.envs.agents import load_agent
    from fastdt.envs.collection import collect_to_file
    from fastdt.envs.evaluation import check_fits, environment_for

    if (episodes is None) == (steps is None):
        raise ValueError("give either --episodes or --steps")
    num_envs = min(num_envs, episodes or steps or 1)
    env_options = options.parse_assignments(env_option)
    checkpoint = None
    if source != "random" and (":" not in source or Path(source).expanduser().exists()):
        checkpoint = options.open_checkpoint(source, facts_file, fact, target_return=target_return)
        options.require_target(checkpoint)
        env_options = environment_for(checkpoint, env, env_options)[1]
        env = env or checkpoint.acting.env_id
    elif fact or facts_file or target_return is not None:
        raise ValueError(f"--target and facts are for a checkpoint, which {source} is not")
    elif precision != "float32":
        raise ValueError(f"--precision is for a checkpoint, which {source} is not")
    if env is None:
        raise ValueError(f"give the environment (--env) for {source} to play in")
    start = time.perf_counter()
    # Environments and the user's function may print.
    with (
        reserve(out, overwrite) as out,
        redirect_stdout(sys.stderr),
        closing(make_envs(env, num_envs, seed, **env_options)) as envs,
    ):
        if checkpoint is None:
            agent = load_agent(source, envs, seed)
        else:
            check_fits(checkpoint, envs)
            agent = Policy(
                checkpoint,
                device=device,
                num_envs=num_envs,
                threads=threads,
                precision=cast(Precision, precision),
                seed=seed,
            )
        buffer = collect_to_file(agent, envs, out, overwrite, episodes, steps)
    seconds = time.perf_counter() - start

    report = summarize_dataset(buffer)
    if as_json:
        print_json(report | {"dataset": str(out), "env": env, "seed": seed, "seconds": seconds})
    else:
        inspect.print_dataset(report)
        print(f"\nwrote {out}, a fastdt buffer, in {seconds:.1f} s")
