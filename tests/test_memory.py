import subprocess
import sys

import pytest
import torch

from fastdt import Policy
from fastdt._util import memory


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "500\n"}, [500]),
        ("0::/job/step", {"job/step/memory.max": "max\n", "job/memory.max": "700\n"}, [700]),
        ("5:cpu:/a\n4:memory:/docker/a:b\n0::/", {"memory/memory.limit_in_bytes": "900"}, [900]),
        ("0::/user.slice", {"other.slice/memory.max": "1"}, []),
        (None, {}, []),
    ],
)
def test_a_containers_limit_is_found(tmp_path, membership, files, expected):
    for name, text in (files | ({"cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory._group_limits(tmp_path / "cgroup", tmp_path)) == expected


def test_a_torch_file_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    torch.save({"weight": torch.zeros(1000)}, tmp_path / "model.pt")
    monkeypatch.setattr(memory, "PHYSICAL_MEMORY", 3000)
    with pytest.raises(ValueError, match=r"model\.pt: it would take .* GB of memory"):
        Policy.load(tmp_path)


def test_the_engine_keeps_to_the_same_limit():
    script = """
import os
os.sysconf = lambda name: 10_000  # pages, and bytes a page
from fastdt import Policy
from fastdt.envs.demo import HOPPER
Policy.load(HOPPER, num_envs=4096)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "100 MB: lower num_envs" in result.stderr
