"""Which runs are seeds of the same experiment."""

import re
from collections import Counter
from collections.abc import Mapping

from fastdt.checkpoint import Checkpoint
from fastdt.training.run.record import RunRecord, read_record
from fastdt.training.run.settings import ADJUSTABLE

# These change nothing about what a run learns, or tell only its seeds apart.
_INCIDENTAL = {*ADJUSTABLE, "seed", "n_bytes"} - {"steps", "target_return"}


def group_runs(checkpoints: Mapping[str, Checkpoint]) -> dict[str, list[str]]:
    """A group is named by its folders, or else by what the groups differ in."""
    records = {run: read_record(run) for run in checkpoints}
    # Of a checkpoint outside a run's folder, only the architecture is known.
    settings = {
        run: x.settings if x else vars(checkpoints[run].model) for run, x in records.items()
    }
    datasets = {
        run: "dataset " + (x.data_fingerprint[:6] if x else "") for run, x in records.items()
    }
    seeds = {run: own.get("seed", run) for run, own in settings.items()}
    patterns = _patterns(seeds)
    keys = sorted({key for own in settings.values() for key in own} - _INCIDENTAL)
    varying = [x for x in keys if len({repr(own.get(x)) for own in settings.values()}) > 1]

    def stated(run: str) -> str:
        own = settings[run]
        return ", ".join(f"{x}={own[x]}" for x in varying if own.get(x) is not None) or "default"

    groups = _split({"all": list(checkpoints)}, {run: stated(run) for run in checkpoints})
    groups = _split(groups, _starts(records, patterns))
    # If no two runs share a dataset, each seed is assumed to have collected its own.
    groups = _split(groups, datasets, unless_distinct=datasets)
    # Runs with the same seed must differ in something unrecorded, so their folders' names decide.
    groups = _split(groups, patterns, unless_distinct=seeds)
    names = [name for runs in groups.values() for name in {patterns[run] for run in runs}]
    if len(names) == len({*names}) == len(groups):
        return dict(zip(names, groups.values(), strict=True))
    return groups


def _split(
    groups: Mapping[str, list[str]],
    labels: Mapping[str, str],
    unless_distinct: Mapping[str, object] | None = None,
) -> dict[str, list[str]]:
    """Splits each group by its runs' labels, unless they all differ in `unless_distinct`."""
    parts: dict[str, list[str]] = {}
    for name, runs in groups.items():
        is_uniform = len({labels[run] for run in runs}) == 1
        is_exempt = unless_distinct and len({unless_distinct[run] for run in runs}) == len(runs)
        for run in runs:
            own_name = f"{name}, {labels[run]}".removeprefix("all, ")
            parts.setdefault(name if is_uniform or is_exempt else own_name, []).append(run)
    return parts


def _starts(records: Mapping[str, RunRecord | None], patterns: Mapping[str, str]) -> dict[str, str]:
    """A label for the policy that each run began from.

    Runs such as tuned-0 and tuned-1 share a label if each began from another policy, as when every
    seed continues its own pretraining.
    """
    inits = {run: record and record.init_fingerprint for run, record in records.items()}
    labels = {}
    for run, init in inits.items():
        alike = [inits[other] for other in inits if patterns[other] == patterns[run]]
        if all(alike) and len({*alike}) == len(alike) > 1:
            labels[run] = patterns[run]
        else:
            labels[run] = f"init {init[:6]}" if init else "no init"
    return labels


def _patterns(seeds: Mapping[str, object]) -> dict[str, str]:
    """runs/expert-2 -> runs/expert-*, if 2 is its seed. The commonest pattern wins."""
    options = {
        run: [
            f"{run[: x.start()]}*{run[x.end() :]}"
            for x in re.finditer(r"\d+", run)
            if int(x[0]) == seed
        ]
        for run, seed in seeds.items()
    }
    counts = Counter(pattern for own in options.values() for pattern in own)
    return {
        run: max(own[::-1], key=counts.__getitem__, default=run) for run, own in options.items()
    }
