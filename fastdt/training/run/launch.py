"""What every method does before its first update: settings, the folder, and resuming."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fastdt._util.extras import require
from fastdt.checkpoint import Checkpoint
from fastdt.training import methods
from fastdt.training.parts.config import RunConfig, ValidationConfig, field_names
from fastdt.training.run import loop
from fastdt.training.run.folder import CONFIG, RunFolder
from fastdt.training.run.learner import Position, Setup, State, weights_fingerprint
from fastdt.training.run.processes import join_processes, use_device
from fastdt.training.run.settings import (
    resumed_settings,
    stored_settings,
    with_current_names,
    with_preset,
)

FilePath = str | os.PathLike[str]


class Plan(NamedTuple):
    """Which method to run, and how."""

    method: str
    settings: Mapping[str, Any]  # from the user's file and flags
    inputs: tuple[Any, ...] = ()  # for the method's `prepare`
    has_model: bool = False  # whether the user gave a model to start from
    init: Checkpoint | None = None  # that model, if it is a checkpoint


def launch(
    make_plan: Callable[[Checkpoint | None], Plan],
    out: FilePath,
    config: FilePath | None,
    resume: bool,
    overwrite: bool,
    callbacks: loop.Callbacks,
) -> loop.Result:
    """Starts or resumes the run in `out`. No file is replaced before the learner has been made.

    `make_plan` is given the policy of the run that resumes, if one does.
    """
    if resume and overwrite:
        raise ValueError("give either --resume or --overwrite")
    listeners, folder = loop.checked_callbacks(callbacks), RunFolder(out)
    with ExitStack() as stack:
        processes = stack.enter_context(join_processes())
        if processes.rank == 0:
            stack.enter_context(folder.locked())
        saved = processes.from_first(folder.load) if resume else None
        plan = make_plan(saved.checkpoint if saved else None)
        kind, prepare = methods.load(plan.method)
        given = with_preset(kind, plan.settings, plan.has_model)
        asked = _continued(kind, saved, given) if saved else kind.of(given)
        folder.loads_best = asked.loads_best
        if not saved and processes.rank == 0 and not overwrite:
            folder.check_unused()
            _check_config_is_ours(folder, config)
        if asked.tensorboard:
            require("tensorboard", extra="tensorboard")
        device = stack.enter_context(use_device(asked.device, asked.threads))

        used = stored_settings(vars(asked))
        if saved and asked.env == (acting := saved.checkpoint.acting).env_id:
            # The policy also has the defaults that applied when the run began.
            asked = replace(asked, env_options=acting.env_options | asked.env_options)
        setup = Setup(asked, device, processes, stack, saved, plan.method)
        learner = prepare(setup, *plan.inputs)
        if saved:
            learner.restore(saved.tensors)
        elif getattr(asked, "loss", None):  # A mistake in it must not cost the run that is there.
            learner.probe(0)
        position = saved.position if saved else Position()
        checkpoint, tensors = learner.checkpoint(), learner.tensors()
        init = weights_fingerprint(plan.init) if plan.init else None
        init = saved.init_fingerprint if saved else init
        start = State(
            used, setup.data_fingerprint, position, checkpoint, tensors, setup.data_record, init
        )
        if processes.rank == 0:
            folder.save(start)  # If this fails, the run that it was to replace is still whole.
            if position == Position():
                folder.clear_records()
            if not _is_same_file(config, folder.path / CONFIG):
                folder.write_config(start.settings)
        return loop.run(learner, start, asked, folder, processes, listeners)


def _continued(kind: type[RunConfig], saved: State, given: Mapping[str, Any]) -> RunConfig:
    stored = with_current_names(saved.settings)
    if foreign := sorted(stored.keys() - field_names(kind)):
        raise ValueError(f"the run is another method's: it has the setting {foreign[0]}")
    if issubclass(kind, ValidationConfig):  # A run from before this setting trains on everything.
        stored.setdefault("validation", 0)
    kind.check_names(given)
    config = kind.of(resumed_settings(stored, given, saved.checkpoint))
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
