"""`fastdt collect`"""

import itertools
import sys
import time
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fastdt._util.extras import require
from fastdt._util.files import check_free, reserve
from fastdt._util.progress import progress_bar
from fastdt.cli import inspect, options
from fastdt.cli.output import print_json
from fastdt.cli.stopping import StopSignals
from fastdt.policy import Policy

if TYPE_CHECKING:
    from fastdt.data import TrajectoryBuffer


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
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Play whole episodes and save them as a dataset."""
    require("gymnasium", extra="envs")
    from fastdt.cli import collecting
    from fastdt.data.summary import summarize_dataset
    from fastdt.envs import make_envs
    from fastdt.envs.evaluation import check_fits, environment_for

    if (episodes is None) == (steps is None):
        raise ValueError("give either --episodes or --steps")
    num_envs = min(num_envs, episodes or steps or 1)
    env_options = options.parse_assignments(env_option)
    checkpoint = None
    if collecting.names_checkpoint(source):
        checkpoint = options.open_checkpoint(source, facts_file, fact, target_return=target_return)
        options.require_target(checkpoint)
        env_options = environment_for(checkpoint, env, env_options)[1]
        env = env or checkpoint.acting.env_id
    elif fact or facts_file or target_return is not None:
        raise ValueError(f"--target and facts are for a checkpoint, which {source} is not")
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
            agent = collecting.plain_agent(source, envs, seed)
        else:
            check_fits(checkpoint, envs)
            agent = Policy(checkpoint, device=device, num_envs=num_envs, threads=threads, seed=seed)

        buffer = collecting.buffer_for(envs, steps)
        with StopSignals() as signals:
            try:
                with signals.interruptible(), progress_bar() as bar:
                    task = bar.add_task("steps" if steps else "episodes", total=steps or episodes)
                    for n_steps in collecting.play(agent, envs, buffer, episodes, steps):
                        bar.update(task, completed=n_steps if steps else buffer.n_episodes)
                        signals.raise_if_received()
                check_free(out, overwrite)  # another program may have written it meanwhile
            except BaseException:
                _keep_finished(buffer, out)
                raise
            buffer.save(out, trim=True)
    seconds = time.perf_counter() - start

    report = summarize_dataset(buffer)
    if as_json:
        print_json(report | {"dataset": str(out), "env": env, "seed": seed, "seconds": seconds})
    else:
        inspect.print_dataset(report)
        print(f"\nwrote {out}, a fastdt buffer, in {seconds:.1f} s")


def _keep_finished(buffer: "TrajectoryBuffer", out: Path) -> None:
    """An earlier run's rescued episodes are not overwritten."""
    if buffer.n_episodes:
        names = (Path(f"{out}.partial{n if n > 1 else ''}") for n in itertools.count(1))
        buffer.save(partial := next(name for name in names if not name.exists()), trim=True)
        print(f"kept the {buffer.n_episodes:,} finished episodes in {partial}")
