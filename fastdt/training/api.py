"""`fastdt.train`, `fastdt.finetune` and `fastdt.learn`"""

from typing import Any, Literal

from torch import nn

from fastdt._util.plain_data import convert
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.loading import Source
from fastdt.interop import load_checkpoint
from fastdt.policy import Policy
from fastdt.spec import CompiledSpec
from fastdt.training.methods import load
from fastdt.training.parts.config import Model, field_names
from fastdt.training.parts.offline import Dataset
from fastdt.training.run.launch import FilePath, Plan, launch
from fastdt.training.run.loop import Callbacks, Result
from fastdt.training.run.record import read_record
from fastdt.training.run.settings import gather_settings

Method = Literal["upside-down", "her", "tdm", "ppo"]


def train(
    dataset: Source | TrajectoryBuffer,
    out: FilePath,
    *,
    config: FilePath | None = None,
    init: FilePath | Policy | Checkpoint | None = None,
    facts: dict[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Callbacks = (),
    **settings: Any,
) -> Result:
    """Trains a policy into the folder `out`, which `Policy.load` then takes.

    Args:
        dataset: a buffer, or whatever `TrajectoryBuffer.load` reads.
        config: a TOML file of settings.
        init: the policy to start from.
        facts: what the file of `init` leaves out, as in `Policy.load`.
        resume: continue the run in `out`, if there is one, with its settings.
        overwrite: replace the run in `out`.
        callbacks: functions that get each step's logged metrics as a dict. One that returns True
            ends the run early.
        settings: `env`, `steps`, `preset` and the others of docs/training.md. `env` may be a
            Gymnasium environment or a function that makes one, `model` a PyTorch module, and
            `loss` a function of a `Prediction`: see docs/experiments.md. `rewards` may be a
            function, as in `TrajectoryBuffer.load`. With `model="trajectory"` it is a
            Trajectory Transformer: see docs/planning.md.
    """
    if facts and init is None:
        raise ValueError("facts describe the checkpoint of --init, but there is none")
    data, given = _dataset_and_settings(dataset, config, settings)
    if isinstance(given.get("model"), nn.Module):
        if init is not None:
            raise ValueError("init is for fastdt's own models: load your module's weights yourself")

        def plan_module(resumed: Checkpoint | None) -> Plan:
            return Plan("custom_model", given, (data, resumed), has_model=True)

        return launch(plan_module, out, config, resume, overwrite, callbacks)
    if callable(given.get("model")):
        raise ValueError("model must be an instance of torch.nn.Module, not a class or a function")
    model = convert("model", given.pop("model", None), Model | None)

    def plan(resumed: Checkpoint | None) -> Plan:
        if resumed and isinstance(resumed.model, CompiledSpec):
            raise ValueError("the run trains a module of yours: pass it again (model=) to resume")
        # A run that resumes does not open `init`, which may be gone by then.
        start = resumed or (None if init is None else _as_checkpoint(init, **facts or {}))
        record = None if resumed else read_record(init)
        inputs = data._replace(earlier=record and record.data), start
        method = f"{_model_to_train(model, start, given)}_transformer"
        return Plan(method, given, inputs, has_model=init is not None, init=start)

    return launch(plan, out, config, resume, overwrite, callbacks)


def finetune(
    checkpoint: FilePath | Policy | Checkpoint,
    dataset: Source | TrajectoryBuffer,
    out: FilePath,
    *,
    config: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Callbacks = (),
    **settings: Any,
) -> Result:
    """Improves a policy in the environment `env`, starting from the dataset's best episodes.

    The arguments are those of `train`, and docs/methods.md has the further settings.
    """
    data, given = _dataset_and_settings(dataset, config, settings)
    start = _as_checkpoint(checkpoint)
    plan = Plan("online_dt", given, (data, start), has_model=True, init=start)
    return launch(lambda _: plan, out, config, resume, overwrite, callbacks)


def learn(
    method: Method,
    out: FilePath,
    *,
    config: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Callbacks = (),
    **settings: Any,
) -> Result:
    """Learns a policy in the environment `env`, from no data.

    The other arguments are those of `train`. docs/methods.md and docs/memory.md have the settings.
    """
    plan = Plan(convert("method", method, Method), gather_settings(config, settings))
    return launch(lambda _: plan, out, config, resume, overwrite, callbacks)


def _dataset_and_settings(
    source: Source | TrajectoryBuffer, config: FilePath | None, settings: dict[str, Any]
) -> tuple[Dataset, dict[str, Any]]:
    given = gather_settings(config, settings)
    return Dataset(source, given.pop("rewards") if callable(given.get("rewards")) else None), given


def _model_to_train(model: Model | None, start: Checkpoint | None, given: dict[str, Any]) -> Model:
    if start:
        stored: Model = "trajectory" if start.plans else "decision"
        if model not in (None, stored):
            raise ValueError(f"the checkpoint to go on from has model={stored!r}, not {model!r}")
        model = stored
    if model != "trajectory":
        own, other = (load(f"{x}_transformer")[0] for x in ("decision", "trajectory"))
        for name in sorted((given.keys() & field_names(other)) - {*field_names(own)}):
            raise ValueError(f"{name} is a Trajectory Transformer's setting (--model trajectory)")
    return model or "decision"


def _as_checkpoint(source: FilePath | Policy | Checkpoint, **facts: Any) -> Checkpoint:
    return load_checkpoint(source.checkpoint if isinstance(source, Policy) else source, **facts)
