"""`fastdt learn METHOD`"""

from typing import TYPE_CHECKING, Any

import typer

import fastdt
from fastdt.cli import runs

if TYPE_CHECKING:
    from fastdt.training.api import Method
    from fastdt.training.run.loop import Result

app = typer.Typer(help="Learn a policy in an environment, from no data.", no_args_is_help=True)


def _add(method: "Method", summary: str) -> None:
    @app.command(method, help=summary)
    @runs.command(method)
    def run(out: runs.Out, **settings: Any) -> "Result":
        return fastdt.learn(method, out, **settings)


_add("upside-down", "Upside-down RL: a Decision Transformer commanded by a return and a horizon.")
_add("her", "Hindsight experience replay, on DQN or DDPG.")
_add("tdm", "A temporal difference model, for reaching goals and for planning.")
_add("ppo", "PPO, for agents with a memory: GTrXL, adaptive span, CoBERL or an LSTM.")
