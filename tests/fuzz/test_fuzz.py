import os
import subprocess
import sys
from pathlib import Path


def test_the_first_cases_of_the_quicker_targets():
    targets = ["checkpoints", "buffers", "datasets", "hdf5_datasets", "atari_shards"]
    targets += ["other_libraries", "lerobot_datasets"]
    targets += ["actors", "window_engines", "buffer_cores", "training_kernels", "tables", "bags"]
    if Path(os.environ.get("FASTDT_TEST_DATA", "absent"), "formats").is_dir():
        targets.append("foreign_checkpoints")
    command = [sys.executable, "-m", "tests.fuzz", *targets, "--cases=80"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
