"""The numbers that `fastdt eval --targets` takes."""

import math
import re
from collections.abc import Sequence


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
