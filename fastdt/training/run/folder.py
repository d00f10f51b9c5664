"""A run's folder: its policy, its metrics, and the state that it resumes from."""

import dataclasses
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import tomli_w
from safetensors import SafetensorError, safe_open
from torch import tensor

from fastdt._util.files import atomic_write, remove_abandoned_drafts
from fastdt._util.plain_data import convert
from fastdt.checkpoint import FILE_NAME, Checkpoint, read_specs
from fastdt.training.run.learner import Position, State, add_prefix, split_prefix
from fastdt.training.run.record import BEST, HEADER_KEY, LATEST, STATE, DataRecord
from fastdt.training.run.settings import is_code

CONFIG, METRICS, CURVE, EVENTS = "config.toml", "metrics.jsonl", "curve.png", "tensorboard"
_RECORDS = (BEST, METRICS, CURVE, EVENTS)
_RESULTS = (STATE, FILE_NAME, LATEST, *_RECORDS)

_WEIGHT, _LEARNER = "weights.", "learner."


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.loads_best = False  # whether policy.safetensors is the best policy, not the latest

    @property
    def latest(self) -> Path:
        return self.path / (LATEST if self.loads_best else FILE_NAME)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock if the process dies. An unused new folder is removed."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(lock_file := self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.path}") from None
        try:
            for name in (*_RESULTS, CONFIG):
                remove_abandoned_drafts(self.path / name)
            yield
        finally:
            if not (self.path / STATE).exists():
                lock_file.unlink(missing_ok=True)
            lock.release()
            for folder in created:
                with suppress(OSError):  # It is not empty.
                    folder.rmdir()

    def check_unused(self) -> None:
        if (self.path / STATE).exists():
            raise ValueError(
                f"{self.path} holds a run. Continue it (--resume) or replace it (--overwrite)"
            )
        if found := [name for name in _RESULTS if (self.path / name).exists()]:
            raise ValueError(
                f"{self.path} holds {found[0]}, but no run. Pass --overwrite to replace it"
            )

    def clear_records(self) -> None:
        for name in _RECORDS:
            if name == EVENTS and (self.path / name).is_dir():
                shutil.rmtree(self.path / name)
            (self.path / name).unlink(missing_ok=True)
        if not self.loads_best:
            (self.path / LATEST).unlink(missing_ok=True)

    def write_config(self, settings: Mapping[str, Any]) -> None:
        def without_none(table: Mapping[str, Any]) -> dict[str, Any]:  # TOML has no None.
            return {name: value for name, value in table.items() if value is not None}

        plain = {name: value for name, value in settings.items() if not is_code(name, value)}
        options = {"env_options": without_none(settings["env_options"])}
        with atomic_write(self.path / CONFIG) as file:
            tomli_w.dump(without_none(plain) | options, file)

    def save(self, state: State) -> None:
        """The state is written first. After a crash, resuming from it writes the policy again."""
        checkpoint = state.checkpoint
        header = checkpoint.header() | {
            "settings": state.settings,
            "data_fingerprint": state.data_fingerprint,
            "position": dataclasses.asdict(state.position),
        }
        if state.init_fingerprint:
            header["init_fingerprint"] = state.init_fingerprint
        tensors = {_WEIGHT + name: tensor(x) for name, x in checkpoint.weights.items()}
        tensors |= add_prefix(state.tensors, _LEARNER)
        if state.data_record:
            header["data"], arrays = state.data_record.stored()
            tensors |= {name: tensor(x) for name, x in arrays.items()}
        tensors = {name: x.cpu().contiguous() for name, x in tensors.items()}
        with atomic_write(self.path / STATE) as file:
            file.write(safetensors.torch.save(tensors, {HEADER_KEY: json.dumps(header)}))
        checkpoint.save(self.latest)
        if self.loads_best:
            has_best = state.position.has_best and (self.path / BEST).exists()
            with atomic_write(self.path / FILE_NAME) as file:
                file.write((self.path / (BEST if has_best else LATEST)).read_bytes())

    def load(self) -> State | None:
        file = self.path / STATE
        if not file.exists():
            return None
        try:
            with safe_open(file, "pt") as stored:
                header = json.loads(stored.metadata()[HEADER_KEY])
                specs = read_specs(header)
                tensors = {name: stored.get_tensor(name).clone() for name in stored.keys()}  # noqa: SIM118
            weights = {name: x.numpy() for name, x in split_prefix(tensors, _WEIGHT)[0].items()}
            return State(
                convert("settings", header["settings"], dict[str, Any]),
                convert("data_fingerprint", header["data_fingerprint"], str),
                convert("position", header["position"], Position),
                Checkpoint(*specs, weights),
                split_prefix(tensors, _LEARNER)[0],
                DataRecord.read(header, tensors.__getitem__),
                convert("init_fingerprint", header.get("init_fingerprint"), str | None),
                sampled_fingerprint=header["format_version"] == 1,
            )
        except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"cannot resume from {file}: {error}") from None
