"""Loading tables and ROS bags, beside their libraries' bare reads, and at ten times the size."""

import io
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from PIL import Image
from rosbags.highlevel import AnyReader

from benchmarks.harness import Schedule, median_seconds
from benchmarks.speed.common import run_script
from benchmarks.workloads import d4rl_arrays
from fastdt import TrajectoryBuffer
from tests.data.bags import compressed, joints, twist, write_bag

SCHEDULE = Schedule(5, warm_up=False)
MOST_GROWTH = 15  # at ten times the size, of which only a tenth may fit in the caches
MEASURE_MEMORY = """
import ast, fastdt.data
load = lambda path: fastdt.data.TrajectoryBuffer.load(path, **ast.literal_eval(sys.argv[3]))
load(sys.argv[1])  # which imports the library
figures.append(megabytes("VmRSS"))
load(sys.argv[2])
"""


def log_table(steps):
    arrays = d4rl_arrays(steps, min(steps, 1000))
    columns = {"episode": np.arange(steps) // 1000, "step": np.arange(steps) % 1000}
    for stem, name in (("obs", "observations"), ("action", "actions")):
        columns |= {f"{stem}_{i}": column for i, column in enumerate(arrays[name].T)}
    return pa.table(columns | {"reward": arrays["rewards"], "terminated": arrays["terminals"]})


def write_table(write, path, steps):
    write(log_table(steps), path)


def write_folder(path, steps):
    path.mkdir()
    table = log_table(steps).drop_columns("episode")
    for start in range(0, steps, 1000):
        pyarrow.csv.write_csv(table.slice(start, 1000), path / f"{start}.csv")


def write_robot(storage, camera, path, steps):
    """Joints and commands come at 30 Hz, so resampling can skip none of them."""
    rng = np.random.default_rng(0)
    state, command = joints(**{f"joint_{i}": i for i in range(7)}), twist(0.5)
    messages = {"/joint_states": state, "/cmd_vel": command}
    if camera:
        messages["/camera"] = compressed(
            rng.integers(256, size=(96, 96, 3), dtype=np.uint8), "jpeg"
        )
    events = [(step * 1000 / 30, *each) for step in range(steps) for each in messages.items()]
    write_bag(path, events, storage)


def read_bag(path):
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            if connection.topic == "/camera":
                np.asarray(Image.open(io.BytesIO(message.data)))


def read_folder(path):
    return [pyarrow.csv.read_csv(file) for file in path.iterdir()]


ROBOT = {"observations": "/joint_states.position", "actions": "/cmd_vel", "rate": 30}
CAMERA = ROBOT | {"observations": ["/joint_states.position", "/camera"]}
# The steps, how to write and read them without fastdt, and the options.
CASES = {
    "log.csv": (200_000, partial(write_table, pyarrow.csv.write_csv), pyarrow.csv.read_csv, {}),
    "log.parquet": (
        1_000_000,
        partial(write_table, pyarrow.parquet.write_table),
        pyarrow.parquet.read_table,
        {},
    ),
    "csv_folder": (100_000, write_folder, read_folder, {}),
    "mcap": (20_000, partial(write_robot, "mcap", False), read_bag, ROBOT),
    "sqlite3": (20_000, partial(write_robot, "sqlite3", False), read_bag, ROBOT),
    "mcap_with_jpeg": (2000, partial(write_robot, "mcap", True), read_bag, CAMERA),
}


@pytest.mark.parametrize("name", CASES)
def test_loading(benchmark, conclude, tmp_path, name):
    steps, write, bare_read, options = CASES[name]
    tiny, small, large = (tmp_path / f"{size}_{name}" for size in ("tiny", "small", "large"))
    write(tiny, 10), write(small, steps // 10), write(large, steps)
    load = partial(TrajectoryBuffer.load, **options)
    calls = {"fastdt": partial(load, large), "bare": partial(bare_read, large)}
    seconds = median_seconds(calls | {"a tenth": partial(load, small)}, SCHEDULE)
    benchmark.pedantic(load, (small,))
    megabytes = []
    for path in (small, large):
        _, before, peak = run_script(MEASURE_MEMORY, tiny, path, repr(options))
        megabytes.append(peak - before)
    ratio, slowdown = seconds["fastdt"] / seconds["bare"], seconds["fastdt"] / seconds["a tenth"]
    growth = megabytes[1] / megabytes[0]
    conclude(
        f"{steps:,} steps in {1e3 * seconds['fastdt']:.0f} ms, {ratio:.2f}x the bare read's "
        f"{1e3 * seconds['bare']:.0f} ms (target 2x), with {megabytes[1]:.0f} MB at the peak. That "
        f"is {slowdown:.1f}x the time and {growth:.1f}x the memory of a tenth (target linear)",
        ratio <= 2 and max(slowdown, growth) <= MOST_GROWTH,
        **seconds,
        megabytes=megabytes,
    )
