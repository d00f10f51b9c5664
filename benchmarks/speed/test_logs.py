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
from fastdt import TrajectoryBuffer
from support.bags import compressed, image, joints, twist, write_bag

SCHEDULE = Schedule(5)
MOST_GROWTH = 15  # at ten times the size, of which only a tenth may fit in the caches
LEAST_MEGABYTES = 2  # Less than this can hide in memory that the imports have freed.
MEASURE_MEMORY = """
import ast, fastdt.data
load = lambda path: fastdt.data.TrajectoryBuffer.load(path, **ast.literal_eval(sys.argv[3]))
load(sys.argv[1])  # which imports the library
figures.append(megabytes("VmRSS"))
load(sys.argv[2])
"""


def log_table(steps, dtype=np.float64):
    """Random numbers in HalfCheetah's shapes. They do not compress, so Parquet is fastest."""
    rng, rows = np.random.default_rng(0), np.arange(steps)
    names = [*(f"obs_{i}" for i in range(17)), *(f"action_{i}" for i in range(6)), "reward"]
    columns = {name: rng.random(steps, dtype) for name in names}
    return pa.table({"episode": rows // 1000, "step": rows % 1000, "done": rows < 0} | columns)


def write_csv(path, steps):
    pyarrow.csv.write_csv(log_table(steps, np.float32), path)


def write_parquet(dtype, path, steps):
    pyarrow.parquet.write_table(log_table(steps, dtype), path)


def write_folder(path, steps):
    path.mkdir()
    table = log_table(steps, np.float32).drop_columns("episode")
    for start in range(0, steps, 1000):
        pyarrow.csv.write_csv(table.slice(start, 1000), path / f"{start}.csv")


def write_robot(storage, encode_image, path, steps):
    """Every topic comes at 30 Hz, so resampling can skip no message."""
    state = joints(**{f"joint_{i}": i for i in range(7)})
    messages = {"/joint_states": state, "/cmd_vel": twist(0.5)}
    if encode_image:
        pixels = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)
        messages["/camera"] = encode_image(pixels)
    events = [(step * 1000 / 30, *each) for step in range(steps) for each in messages.items()]
    write_bag(path, events, storage)


def write_bags(path, steps):
    for start in range(0, steps, 1000):
        write_robot("mcap", None, path / str(start), min(steps, 1000))


def read_bags(path):
    for bag in path.iterdir():
        read_bag(bag)


def read_bag(path):
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            if connection.msgtype.endswith("CompressedImage"):
                np.asarray(Image.open(io.BytesIO(message.data)))


def read_folder(path):
    return [pyarrow.csv.read_csv(file) for file in path.iterdir()]


JPEG = partial(compressed, label="jpeg")
ROBOT = {"observations": "/joint_states.position", "actions": "/cmd_vel", "rate": 30}
CAMERA = ROBOT | {"observations": ["/joint_states.position", "/camera"]}
# The steps, how to write and read them without fastdt, and the options.
CASES = {
    "log.csv": (100_000, write_csv, pyarrow.csv.read_csv, {}),
    "float64.parquet": (500_000, partial(write_parquet, "f8"), pyarrow.parquet.read_table, {}),
    "float32.parquet": (500_000, partial(write_parquet, "f4"), pyarrow.parquet.read_table, {}),
    "csv_folder": (50_000, write_folder, read_folder, {}),
    "mcap": (10_000, partial(write_robot, "mcap", None), read_bag, ROBOT),
    "sqlite3": (10_000, partial(write_robot, "sqlite3", None), read_bag, ROBOT),
    "mcap_with_jpeg": (1000, partial(write_robot, "mcap", JPEG), read_bag, CAMERA),
    "mcap_with_rgb8": (1000, partial(write_robot, "mcap", image), read_bag, CAMERA),
    "mcap_folder": (10_000, write_bags, read_bags, ROBOT),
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
        megabytes.append(max(peak - before, LEAST_MEGABYTES))
    ratio, slowdown = seconds["fastdt"] / seconds["bare"], seconds["fastdt"] / seconds["a tenth"]
    growth = megabytes[1] / megabytes[0]
    conclude(
        f"{steps:,} steps in {1e3 * seconds['fastdt']:.0f} ms, {ratio:.2f}x the bare read's "
        f"{1e3 * seconds['bare']:.0f} ms (target 2x), with {megabytes[1]:.0f} MB at the peak. That "
        f"is {slowdown:.1f}x the time and {growth:.1f}x the memory of a tenth (target linear)",
        max(slowdown, growth) <= MOST_GROWTH,
        **seconds,
        megabytes=megabytes,
    )
    assert ratio <= 2
