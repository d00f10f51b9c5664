"""What every method does before its first update: settings, the folder, and resuming."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fastdt._util.extras import require
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.training import loop
from fastdt.training.config import RunConfig
from fastdt.training.fingerprint import fingerprint, sampled_fingerprint
from fastdt.training.processes import Processes, join_processes, use_device
from fastdt.training.run_folder import CONFIG, Position, RunFolder, State
from fastdt.training.settings import resumed_settings

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Setup[Config: RunConfig]:
    """What a method makes its learner from."""

    config: Config
    device: torch.device
    processes: Processes
    cleanup: ExitStack  # closes when the run ends
    saved: State | None

    def resumed(self, data_fingerprint: str) -> Checkpoint | None:
        """The policy to go on from, if this run continues one."""
        if self.saved and data_fingerprint != self.saved.data_fingerprint:
            raise ValueError(
                "the run began on other data. To go on with this, start a new one from its policy"
            )
        return self.saved.checkpoint if self.saved else None

    def resumed_on(self, data: TrajectoryBuffer) -> tuple[Checkpoint | None, str]:
        """As `resumed`, and the fingerprint to store for this data."""
        whole, is_old = fingerprint(data), self.saved and self.saved.sampled_fingerprint
        return self.resumed(sampled_fingerprint(data) if is_old else whole), whole


def launch[Config: RunConfig](
    method: Callable[[Checkpoint | None], tuple[type[Config], Mapping[str, Any]]],
    prepare: Callable[[Setup[Config]], tuple[loop.Learner, str]],
    out: FilePath,
    config: FilePath | None,
    resume: bool,
    overwrite: bool,
) -> loop.Result:
    """`prepare` gives the learner and its data's fingerprint. Until then, nothing is replaced.

    `method` is told the policy of the run that resumes, if one does. It gives the kind of config
    and the settings, those of the file `config` included.
    """
    if resume and overwrite:
        raise ValueError("give either --resume or --overwrite")
    folder = RunFolder(out)
    with ExitStack() as stack:
        processes = stack.enter_context(join_processes())
        if processes.rank == 0:
            stack.enter_context(folder.locked())
        saved = processes.from_first(folder.load) if resume else None
        kind, given = method(saved.checkpoint if saved else None)
        asked = _continued(kind, saved, given) if saved else kind.of(given)
        folder.loads_best = asked.loads_best
        if not saved and processes.rank == 0 and not overwrite:
            folder.check_unused()
            _check_config_is_ours(folder, config)
        if asked.tensorboard:
            require("tensorboard", extra="tensorboard")
        device = stack.enter_context(use_device(asked.device, asked.threads))

        used = {name: getattr(asked, name) for name in kind.names()}
        if saved and asked.env == (acting := saved.checkpoint.acting).env_id:
            # The policy also has the defaults that applied when the run began.
            asked = replace(asked, env_options=acting.env_options | asked.env_options)
        learner, data_fingerprint = prepare(Setup(asked, device, processes, stack, saved))
        if saved:
            learner.restore(saved.tensors)
        position = saved.position if saved else Position()
        start = State(used, data_fingerprint, position, learner.checkpoint(), learner.tensors())
        if processes.rank == 0:
            folder.save(start)  # if this fails, a run that it was to replace is still whole
            if position == Position():
                folder.clear_records()
            if not _is_same_file(config, folder.path / CONFIG):
                folder.write_config(start.settings)
        return loop.run(learner, start, asked, folder, processes)


def _continued[Config: RunConfig](
    kind: type[Config], saved: State, given: Mapping[str, Any]
) -> Config:
    if foreign := sorted(saved.settings.keys() - kind.names()):
        raise ValueError(f"the run is another method's: it has the setting {foreign[0]}")
    kind.check_names(given)
    config = kind.of(resumed_settings(saved.settings, given, saved.checkpoint))
    if config.steps < saved.position.step:
        raise ValueError(
            f"the run has made {saved.position.step:,} updates, so steps cannot be fewer"
        )
    return config


def _check_config_is_ours(folder: RunFolder, config: FilePath | None) -> None:
    file = folder.path / CONFIG
    if file.exists() and not _is_same_file(config, file):
        raise ValueError(f"{file} would be replaced. Pass it as --config, or pass --overwrite")


def _is_same_file(given: FilePath | None, file: Path) -> bool:
    return given is not None and Path(given).expanduser().resolve() == file.resolve()
