"""The manual's Python examples run as they stand."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.episodes import VARIANTS, random_checkpoint
from tests.test_interop import transformers_model
from tests.training.runs import random_data

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/acting.md",
        "docs/checkpoints.md",
        "docs/datasets.md",
        "docs/evaluation.md",
        "docs/experiments.md",
        "docs/logs.md",
        "docs/memory.md",
        "docs/methods.md",
        "docs/real-time.md",
        "docs/robot-datasets.md",
        "docs/tracing.md",
        "docs/training.md",
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    random_checkpoint(VARIANTS["gym"]).save("runs/hopper")
    transformers_model(state_dim=11).save_pretrained("hopper-dt")
    random_data((11,), 3).save("hopper.buffer")
    names = {"obs": np.zeros(11), "reward": 1.0, "mean": np.zeros(11), "std": np.ones(11)}
    names["robot"] = SimpleNamespace(step=lambda action: (np.zeros(11), 1.0))
    names["model"] = transformers_model(state_dim=11)
    for example in examples:
        exec(example, names)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
