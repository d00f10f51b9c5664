"""The Python examples of docs/gpu.md run as they stand."""

import re
from pathlib import Path

import numpy as np
import torch

from tests.episodes import VARIANTS, random_checkpoint
from tests.kernels.twins import DEVICE, ON_GPU, needs_gpu

_PAGE = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text("utf-8")
*POLICY_EXAMPLES, ATTENTION_EXAMPLE = re.findall(r"```python\n(.*?)```", _PAGE, re.DOTALL)


class Simulator:
    def __init__(self):
        self.actions = []

    def is_running(self):
        return len(self.actions) < 30

    def reset(self):
        return torch.randn(4096, 11, device=DEVICE)

    def step(self, action):
        self.actions.append(action)
        return self.reset(), action[:, 0], action[:, 1] > 0.5


@needs_gpu
def test_the_policy_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_checkpoint(VARIANTS["gym"]).save("runs/hopper")
    names = {"obs": np.zeros(11), "reward": 1.0, "simulator": Simulator()}
    for example in POLICY_EXAMPLES:
        exec(example, names)
    assert torch.stack(names["simulator"].actions).shape == (30, 4096, 3)


def test_the_attention_example():
    code = ATTENTION_EXAMPLE
    if not ON_GPU:  # for the interpreter, one sequence and one head will do
        code = code.replace('"cuda"', '"cpu"').replace("8, ", "1, ").replace(" 4, ", " 1, ")
    exec(code, {})
