"""Damaged files must load and work, or be refused with a message.

Each target takes a folder, and returns the function that tries one case.
"""

import gzip
import io
import itertools
import json
import os
import pickle
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml

from fastdt import Policy, TrajectoryBuffer, train
from fastdt.interop.reading import read_file
from fastdt.latency import synthetic_inputs
from support.robot_files import pickle_tianshou, write_lerobot, write_nested_hdf5
from tests.data import test_lerobot
from tests.data.test_dqn_replay import write_shard
from tests.data.test_other_libraries import IMITATION, RINGS, TENSORS, robomimic, tianshou
from tests.data.test_tables import FLAT, split, write_hdf5, write_npz, write_pickle
from tests.episodes import VARIANTS, random_checkpoint
from tests.fuzz.mutations import damaged, damaged_bytes, damaged_field
from tests.interop.recorded import CASES, Case

STORED = Path(__file__).parents[1] / "stored"


class Unwritable(ValueError):
    """The format's own library cannot write this damage."""


def write(writer, *arguments):
    try:
        return writer(*arguments)
    except (TypeError, AttributeError, OverflowError) as error:
        raise Unwritable from error


def damaged_safetensors(rng, whole):
    if rng.random() < 0.3:
        return damaged_bytes(rng, whole)
    start = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:start])
    if rng.random() < 0.8 and "__metadata__" in header:
        header["__metadata__"] = damaged(rng, header["__metadata__"])
    else:
        header = damaged(rng, header)
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text + whole[start:]


def act(file, **facts):
    policy = Policy.load(file, background=False, **facts)
    inputs = synthetic_inputs(policy.checkpoint)
    for _ in range(6):
        assert np.isfinite(policy.act(*next(inputs))).all()


def sample(path, **options):
    buffer = TrajectoryBuffer.load(path, **options)
    assert buffer.sample(20, 3, seed=0).mask.any(1).all()
    buffer.sample_transitions(20, seed=0), buffer.episode(-1), buffer.best(0.5)


def checkpoints(folder):
    names = "small", "sliding", "small_image", "d3rlpy_layer_norm", "d3rlpy_discrete", "torchrl"
    files = [random_checkpoint(VARIANTS[name]).save(folder).read_bytes() for name in names]

    def case(rng):
        (file := folder / "policy.safetensors").write_bytes(
            damaged_safetensors(rng, rng.choice(files))
        )
        act(file)

    return case


def damaged_parquet(rng, file):
    try:
        table = pa.table(damaged(rng, pq.read_table(file).to_pydict()))
        pq.write_table(table, stream := io.BytesIO())
    except (TypeError, OverflowError, pa.ArrowException) as error:
        raise Unwritable from error
    return stream.getvalue()


def damaged_file(rng, file):
    whole = file.read_bytes()
    if file.suffix == ".parquet" and rng.random() < 0.6:
        return damaged_parquet(rng, file)
    if file.suffix == ".jsonl" and rng.random() < 0.7:
        *lines, last = whole.splitlines()
        return b"\n".join([*lines, json.dumps(damaged(rng, json.loads(last))).encode()])
    if file.suffix == ".safetensors":
        return damaged_safetensors(rng, whole)
    if rng.random() < 0.3 or file.suffix not in (".json", ".yaml", ".d3", ".pt"):
        return damaged_bytes(rng, whole)
    if file.suffix == ".json":
        return json.dumps(damaged(rng, json.loads(whole))).encode()
    if file.suffix == ".yaml":
        return yaml.dump(damaged(rng, yaml.load(whole, yaml.BaseLoader))).encode()
    if file.suffix == ".d3":
        return pickle.dumps(damaged(rng, pickle.loads(whole)))
    torch.save(damaged(rng, read_file(file)), stream := io.BytesIO())
    return stream.getvalue()


@contextmanager
def damaging(rng, files):
    whole = (file := rng.choice(files)).read_bytes()
    file.write_bytes(damaged_file(rng, file))
    try:
        yield
    finally:
        file.write_bytes(whole)


def foreign_checkpoints(folder):
    shutil.copytree(Path(os.environ["FASTDT_TEST_DATA"], "formats"), folder / "formats")
    recorded = [Case(folder / "formats" / name) for name in CASES]

    def case(rng):
        one = rng.choice(recorded)
        if rng.random() < 0.2:
            return act(one.file, **one.facts | damaged_field(rng, one.facts))
        beside = (one.file if one.file.is_dir() else one.file.parent).iterdir()
        with damaging(rng, sorted(f for f in beside if f.name not in ("case.json", "trace.npz"))):
            act(one.file, **one.facts)

    return case


def runs(folder):
    whole = (STORED / "run_v1.safetensors").read_bytes()

    def case(rng):
        shutil.rmtree(folder)
        folder.mkdir()
        (folder / "state.safetensors").write_bytes(damaged_safetensors(rng, whole))
        train(STORED / "run_v1_data.safetensors", folder, resume=True, steps=13, threads=1)

    return case


def buffers(folder):
    images = TrajectoryBuffer(20, frame_stack=2)
    images.add_episode(np.ones((6, 2, 5, 5), np.uint8), range(5), range(5))
    images.save(file := folder / "data")
    files = [file.read_bytes(), (STORED / "buffer_v1.safetensors").read_bytes()]

    def case(rng):
        file.unlink()  # an earlier case may still map it
        file.write_bytes(damaged_safetensors(rng, rng.choice(files)))
        sample(file, memory_map=rng.random() < 0.5)

    return case


def write_groups(path, episodes):
    numbered = enumerate(episodes)
    write_hdf5(path, {f"episode_{i}/{name}": x for i, row in numbered for name, x in row.items()})


def datasets(folder):
    forms = [
        (write_npz, FLAT),
        (write_pickle, FLAT),
        (lambda path, data: write_pickle(path, data, protocol=5), split(FLAT)),
    ]
    return lambda rng: damaged_dataset(rng, folder / "data", *rng.choice(forms))


def hdf5_datasets(folder):
    forms = [(write_hdf5, FLAT), (write_groups, split(FLAT))]
    return lambda rng: damaged_dataset(rng, folder / "data", *rng.choice(forms))


def damaged_dataset(rng, file, writer, data):
    if rng.random() < 0.5:
        write(lambda: writer(file, damaged(rng, data)))
    else:
        writer(file, data)
        file.write_bytes(damaged_bytes(rng, file.read_bytes()))
    sample(file)


def other_libraries(folder):
    def write_legacy(path, data):
        torch.save(data, path, _use_new_zipfile_serialization=False)

    stacked = tianshou("vector", stack_num=4, _save_only_last_obs=True)
    buffers = [*map(tianshou, RINGS), stacked]
    forms = [
        (write_npz, IMITATION),
        (write_nested_hdf5, robomimic()),
        (lambda path, data: write_nested_hdf5(path, data, userblock_size=512), FLAT),
        (lambda path, data: torch.save(data, path), TENSORS),
        (write_legacy, split(TENSORS)),
        *itertools.product((pickle_tianshou, write_nested_hdf5), buffers),
    ]
    return lambda rng: damaged_dataset(rng, folder / "data", *rng.choice(forms))


def lerobot_datasets(folder):
    lengths, cameras = test_lerobot.LENGTHS, ([test_lerobot.CAMERA], [test_lerobot.WRIST])
    features = test_lerobot.VECTORS | test_lerobot.PICTURES
    features |= {name: np.arange(sum(lengths)) % 7 == 0 for name in ("next.reward", "next.done")}
    roots = [write_lerobot(folder / v, v, features, lengths, *cameras) for v in ("v2.1", "v3.0")]

    def case(rng):
        root = rng.choice(roots)
        files = (root / rng.choice(["meta", "meta", "data", "videos"])).rglob("*")
        with damaging(rng, sorted(file for file in files if file.is_file())):
            sample(root, image_size=rng.choice([None, (8, 8)]))

    return case


def minari_datasets(folder):
    import minari

    from tests.data.test_minari import SPACES, draw

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    for kind, data_format in itertools.product(("dict", "jpeg"), ("hdf5", "arrow", "parquet")):
        seen, taken = SPACES[kind]
        flags = {name: [False, True] for name in ("terminations", "truncations")}
        episode = minari.data_collector.EpisodeBuffer(
            observations=draw(seen, 3), actions=draw(taken, 2), rewards=[1.0, 2.0], **flags
        )
        options = {"observation_space": seen, "action_space": taken, "data_format": data_format}
        minari.create_dataset_from_buffers(f"{kind}_{data_format}-v0", [episode], **options)

    def case(rng):
        dataset = rng.choice(sorted(folder.glob("*-v0")))
        with damaging(rng, sorted(file for file in dataset.rglob("*") if file.is_file())):
            sample(dataset)

    return case


def atari_shards(folder):
    def case(rng):
        write_shard(folder, 0, [4, 2, 5], size=rng.choice([8, 40]), time_outs=[6])
        file = rng.choice(sorted(folder.iterdir()))
        file.write_bytes(gzip.compress(damaged_bytes(rng, gzip.decompress(file.read_bytes()))))
        sample(folder)

    return case
