"""`fastdt eval --targets`: achieved against requested return."""

import math
import re
from collections.abc import Sequence
from typing import Any


def parse(texts: Sequence[str]) -> list[float]:
    """Reads numbers between commas or spaces. A thousands separator is refused."""
    parts = " ".join(texts).replace(",", " ").split()
    try:
        targets = [float(part) for part in parts if not re.match(r"0\d", part)]
    except ValueError:
        targets = []
    thousands = len(texts) > 1 and any(re.fullmatch(r"-?\d{1,3},\d{3}", text) for text in texts)
    if thousands or not parts or len(targets) < len(parts) or not all(map(math.isfinite, targets)):
        raise ValueError(f"--targets takes numbers, as in 1800,3600, not {' '.join(texts)!r}")
    return targets


def is_number_list(text: str) -> bool:
    """Whether a word on the command line could have been meant as targets."""
    return re.fullmatch(r"[-+.,\d][-+.,\d_eE ]*", text) is not None


def print_report(summary: dict[str, Any]) -> None:
    print(f"{'requested':>12}{'achieved':>12}")
    columns = (summary[name] for name in ("targets", "mean_returns", "standard_errors"))
    for target, mean, error in zip(*columns, strict=True):
        print(f"{target:12,.1f}{mean:12,.1f}" + ("" if error is None else f" ± {error:,.1f}"))
    if summary["correlation"] is not None:
        print(f"correlation {summary['correlation']:.3f}")
    print(f"wrote {summary['plot']}")
