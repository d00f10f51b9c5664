"""Where a run's settings come from: a preset, a TOML file, flags, or the run that it resumes."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from fastdt._util.plain_data import convert
from fastdt.checkpoint import Checkpoint
from fastdt.spec import ActingSpec, ModelSpec
from fastdt.training.parts.config import (
    CODE_SETTINGS,
    LIMIT_SETTINGS,
    NAME_SETTINGS,
    RunConfig,
    field_names,
    name_of,
    storable,
)

MAX_FILE_BYTES = 2**20

# A resumed run may change these. The others decide what it has learned so far.
ADJUSTABLE = {*field_names(RunConfig), "micro_batch", "target_return"} - {
    "env",
    "env_options",
    "seed",
    *NAME_SETTINGS,
}

# Files, flags and stored runs may also call a setting by its former name.
FORMER_NAMES = {"gae_lambda": "trace_decay"}

Preset = Literal["gym", "atari"]

# The recipes of Chen et al. (2021), as their code has them.
PRESETS: dict[Preset, dict[str, Any]] = {
    "gym": {
        "steps": 100_000,
        "eval_episodes": 100,
        "return_scale": 1000,
        "architecture": "gym",
        "anchor": "start",
        "learning_rate": 1e-4,
        "warmup_steps": 10_000,
        "schedule": "constant",
        "beta2": 0.999,
        "weight_decay": 1e-4,
        "decay": "all",
        "gradient_clip": 0.25,
    },
    "atari": {
        "steps": 19_500,  # five passes over 500,000 steps
        "return_scale": 1,
        "sample": True,
        "architecture": "atari",
        "n_layers": 6,
        "n_heads": 8,
        "context": 30,
        "activation": "gelu",
        "batch_size": 128,
        "learning_rate": 6e-4,
        "warmup_steps": 3,  # 10,240 labels
    },
}


def gather_settings(
    file: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The file's settings, under the overrides that are not None."""
    given = with_current_names(_read_toml(Path(file).expanduser())) if file else {}
    overrides = with_current_names({name: x for name, x in overrides.items() if x is not None})
    if isinstance(given.get("env_options"), dict) and "env_options" in overrides:
        overrides["env_options"] = given["env_options"] | dict(overrides["env_options"])
    if isinstance(rename := overrides.get("rename"), Mapping):  # TOML has no None
        overrides["rename"] = {name: new or "" for name, new in rename.items()}
    _check_imports_nothing(given, overrides)
    settings = given | overrides
    for name in NAME_SETTINGS:
        if isinstance(text := settings.get(name), str):
            settings[name] = [each.strip() for each in text.split(",")]
    for name in ("observations", "actions"):  # A column's name may hold a comma.
        if isinstance(text := settings.get(name), str):
            settings[name] = [text]
    for name in settings.keys() & LIMIT_SETTINGS:
        settings[name] = _numbers(name, settings[name])
    return settings


def with_current_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    renamed = dict(settings)
    for name, former in FORMER_NAMES.items():
        if former in renamed:
            if name in renamed:
                raise ValueError(f"{name} and {former} are one setting, so give only one")
            renamed[name] = renamed.pop(former)
    return renamed


def with_preset(
    kind: type[RunConfig], settings: Mapping[str, Any], has_model: bool = False
) -> dict[str, Any]:
    """The settings over their preset's. A model to start from keeps its own shape and units."""
    given = dict(settings)
    preset = convert("preset", given.pop("preset", None), Preset | None)
    recipe = PRESETS[preset] if preset else {}
    skipped = (
        ("architecture", *field_names(ModelSpec), *field_names(ActingSpec)) if has_model else ()
    )
    recipe = {name: value for name, value in recipe.items() if name not in skipped}
    if recipe.keys() - field_names(kind):
        raise ValueError(
            f"the preset {preset!r} trains a Decision Transformer, and does not fit this method"
        )
    return recipe | given


def stored_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A Python object among them becomes its name in angle brackets."""
    code = (name for name in CODE_SETTINGS if not isinstance(settings.get(name), str | None))
    return {**settings, **{name: f"<{name_of(settings[name])}>" for name in code}}


def is_code(name: str, stored: Any) -> bool:
    return name in CODE_SETTINGS and str(stored).startswith("<")


def resumed_settings(
    stored: Mapping[str, Any], given: Mapping[str, Any], checkpoint: Checkpoint
) -> dict[str, Any]:
    _check_imports_nothing(stored, given)
    code = {name for name, value in stored.items() if is_code(name, value)}
    for name in sorted(code):
        if isinstance(given.get(name), str | None):
            raise ValueError(
                f"the run's {name} was the Python object {stored[name]}: pass it again to resume"
            )
    named = stored_settings(given)
    derived = vars(checkpoint.model) | vars(checkpoint.acting)
    for name in sorted(given.keys() - ADJUSTABLE - code):
        used = derived.get(name) if stored.get(name) is None else stored[name]
        if storable(name, named[name]) != (list(used) if isinstance(used, tuple) else used):
            raise ValueError(
                f"the run has {name} = {used!r}, which resuming cannot change to "
                f"{named[name]!r}. To go on with other settings, start a new run from its policy"
            )
    return {**stored, **given}


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    """From a number, a list, an array, or a flag's text."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = [float(each) for each in value.split(",")]
    return convert(name, value.ravel() if hasattr(value, "ravel") else value, tuple[float, ...])


def _check_imports_nothing(from_file: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if ":" in str(env := from_file.get("env")) and "env" not in given:
        raise ValueError(
            f"the environment {env!r} imports a module, which a file may not ask for; "
            "give it yourself (--env) if you trust it"
        )


def _read_toml(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{file} is over {MAX_FILE_BYTES:,} bytes, so it is no config file")
    try:
        settings = tomllib.loads(file.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid TOML in UTF-8: {error}") from None
    spelled_alike = {name.replace("-", "_"): value for name, value in settings.items()}
    if len(spelled_alike) < len(settings):
        raise ValueError(f"{file} gives a setting twice, with - and with _")
    return spelled_alike
