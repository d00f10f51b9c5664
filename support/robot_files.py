"""Writes LeRobot's, robomimic's and Tianshou's layouts without those libraries."""

import io
import json
import pickle
import sys
import types
from unittest import mock

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS = 10
_PATHS = {
    "v2.1": {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/"
        "episode_{episode_index:06d}.mp4",
    },
    "v3.0": {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    },
}


def write_video(path, frames, fps=FPS):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"g": "8", "crf": "10", "preset": "veryfast"})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_parquet(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def _column(values, is_image):
    if is_image:
        files = [io.BytesIO() for _ in values]
        for frame, file in zip(values, files, strict=True):
            Image.fromarray(frame).save(file, "PNG")
        return pa.array([{"bytes": file.getvalue(), "path": "frame.png"} for file in files])
    column = pa.array(values.ravel())
    for size in values.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def write_lerobot(root, version, features, lengths, videos=(), images=(), names=None, per_file=2):
    """`features` have a row a step. In version 3, `per_file` episodes share a file."""
    paths, lengths = _PATHS[version], np.asarray(lengths)
    starts = np.r_[0, lengths.cumsum()]
    frame_index = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    features = features | {
        "timestamp": (frame_index / FPS).astype(np.float32),
        "frame_index": frame_index,
        "episode_index": np.repeat(np.arange(len(lengths)), lengths),
        "index": np.arange(starts[-1]),
    }
    episodes, per_file = [], per_file if version == "v3.0" else 1
    for file, first in enumerate(range(0, len(lengths), per_file)):
        stop = min(first + per_file, len(lengths))
        part = {name: x[starts[first] : starts[stop]] for name, x in features.items()}
        chunk, index = divmod(file, 2)
        place = {"chunk_index": chunk, "file_index": index}
        fields = {"episode_chunk": chunk, "episode_index": first, **place}
        columns = {n: _column(x, n in images) for n, x in part.items() if n not in videos}
        write_parquet(root / paths["data_path"].format(**fields), columns)
        for key in videos:
            write_video(root / paths["video_path"].format(video_key=key, **fields), part[key])
        for number in range(first, stop):
            episodes.append(entry := {"episode_index": number, "length": int(lengths[number])})
            if version == "v3.0":
                clip = place | {"from_timestamp": (starts[number] - starts[first]) / FPS}
                entry |= {f"data/{name}": x for name, x in place.items()}
                entry |= {f"videos/{key}/{name}": x for key in videos for name, x in clip.items()}
    kinds = dict.fromkeys(videos, "video") | dict.fromkeys(images, "image")
    described = {
        name: {
            "dtype": kinds.get(name, str(x.dtype)),
            "shape": x.shape[1:] or [1],
            "names": (names or {}).get(name),
        }
        for name, x in features.items()
    }
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "features": described}
    (root / "meta").mkdir(exist_ok=True)
    (root / "meta/info.json").write_text(json.dumps(info | paths))
    if version == "v3.0":
        table = pa.Table.from_pylist(episodes)
        write_parquet(root / "meta/episodes/chunk-000/file-000.parquet", table)
    else:
        (root / "meta/episodes.jsonl").write_text("".join(json.dumps(x) + "\n" for x in episodes))
    return root


def write_nested_hdf5(path, content, **options):
    """Dicts become groups, and Python's numbers attributes, as in Tianshou's `save_hdf5`."""

    def write(group, entries):
        for name, value in entries.items():
            if isinstance(value, dict):
                write(group.create_group(name), value)
            elif isinstance(value, int | float):
                group.attrs[name] = value
            elif isinstance(value, np.ndarray) and value.dtype.hasobject:
                group[name] = np.frombuffer(pickle.dumps(value), np.uint8)
                group[name].attrs["__data_type__"] = "pickled_ndarray"
            else:
                group[name] = value

    with h5py.File(path, "w", **options) as file:
        write(file, content)
    return path


def pickle_objects(path, class_name, attributes):
    """Pickles an object, or a list of them, of a class that the reader cannot import."""
    module, _, name = class_name.rpartition(".")
    kind = type(name, (), {"__module__": module})

    def instance(fields):
        vars(value := kind()).update(fields)
        return value

    content = instance(attributes) if isinstance(attributes, dict) else [*map(instance, attributes)]
    modules = dict.fromkeys([module, module.split(".")[0]], types.SimpleNamespace(**{name: kind}))
    with mock.patch.dict(sys.modules, modules), path.open("wb") as file:
        pickle.dump(content, file)
    return path


def pickle_tianshou(path, attributes):
    extras = {"_random_state": np.random.RandomState(0)}
    return pickle_objects(path, "tianshou.data.buffer.base.ReplayBuffer", attributes | extras)
