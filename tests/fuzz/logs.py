"""Damaged tables and ROS bags must load and work, or be refused with a message."""

import pyarrow as pa

from support.bags import compressed, image, joints, number, twist, write_bag
from tests.data.test_frames import (
    INTERLEAVED,
    LOG,
    OBSERVATIONS,
    as_text,
    rows_of,
    with_final_rows,
    without,
    write_parquet,
)
from tests.data.test_ros import PIXELS, stream
from tests.fuzz.mutations import damaged, damaged_bytes
from tests.fuzz.readers import sample, write

CELLS = [
    "",
    " ",
    "nan",
    "-inf",
    "1e99",
    "-1",
    "2",
    "1,5",
    "yes",
    "[1 2]",
    "[]",
    '"',
    "\n",
    "#",
    "é",
]


def tables(folder):
    lists = without("obs_.*") | {"obs": OBSERVATIONS}
    logs = [LOG, rows_of(LOG, INTERLEAVED), without("episode", "step"), lists]
    logs = [{name: column.tolist() for name, column in log.items()} for log in logs]
    logs += [with_final_rows(LOG), with_final_rows(without("episode", "step"))]

    def case(rng):
        log, kind = rng.choice(logs), rng.choice(["csv", "csv", "parquet", "frame"])
        if kind == "frame":  # whose errors nothing wraps
            return sample(write(pa.table, damaged(rng, log)))
        if kind == "parquet":
            write_parquet(file := folder / "log.parquet", log)
            file.write_bytes(damaged_bytes(rng, file.read_bytes()))
            return sample(file)
        name = rng.choice(list(log))
        column = list(log[name])
        column[rng.randrange(len(column))] = rng.choice(CELLS)
        text = as_text(log | {name: column}, rng.choice(",;\t")).encode()
        (file := folder / "log.csv").write_bytes(
            damaged_bytes(rng, text) if rng.random() < 0.4 else text
        )
        sample(file)

    return case


def bags(folder):
    times = range(0, 1200, 100)
    events = stream("/joints", times, lambda t: joints(a=t, b=1)) + stream("/cmd", times, twist)
    events += stream("/raw", times[::4], lambda _: image(PIXELS)) + stream("/reward", times, number)
    events += stream("/jpeg", times[::4], lambda _: compressed(PIXELS, "jpeg"))
    written = [write_bag(folder / storage, events, storage) for storage in ("mcap", "sqlite3")]
    options = {
        "observations": ["/joints", "/raw", "/jpeg"],
        "actions": "/cmd",
        "rewards": "/reward",
    }

    def case(rng):
        file = rng.choice(sorted(rng.choice(written).iterdir()))
        whole = file.read_bytes()
        file.write_bytes(damaged_bytes(rng, whole))
        try:
            sample(
                file if file.suffix != ".yaml" and rng.random() < 0.5 else file.parent,
                rate=10,
                **options,
            )
        finally:
            file.write_bytes(whole)

    return case
