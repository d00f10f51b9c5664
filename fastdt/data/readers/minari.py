"""Minari datasets, stored as HDF5, Arrow or Parquet.

Minari's own loader is not used: it may build the environment that the metadata names, which
imports and runs code of the dataset's choosing.
"""

import io
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastdt._util.extras import require
from fastdt.data.environment import Environment, can_state, stated_spaces
from fastdt.data.readers.tables import Dataset, ReadOptions, read_episodes

_MAIN_FILE = "main_data.hdf5"
Space = dict[str, Any]  # a Gymnasium space, as Minari describes it
Tables = Iterator[tuple[int, dict[str, Any]]]


def root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


def data_folder(path: Path) -> Path | None:
    """The `data` folder, given it, the dataset's folder or the main file."""
    for folder in (path / "data", path.parent if path.name == _MAIN_FILE else path):
        # Other folders have a metadata.json too. In Arrow and Parquet, "0" is the first episode.
        has_episodes = (folder / _MAIN_FILE).is_file() or (folder / "0").is_dir()
        if has_episodes and (folder / "metadata.json").is_file():
            return folder
    if (path / "data" / _MAIN_FILE).is_file():  # old datasets have no metadata file
        return path / "data"
    return None


def is_dataset(source: object) -> bool:
    return any(kind.__name__ == "MinariDataset" for kind in type(source).__mro__)


def open_object(dataset: Any, options: ReadOptions) -> AbstractContextManager[Dataset]:
    """A `MinariDataset`, which may hold only some of the episodes in its files."""
    return open_dataset(Path(dataset.storage.data_path), options, dataset.episode_indices.tolist())


@contextmanager
def open_dataset(
    folder: Path, options: ReadOptions, numbers: Sequence[int] | None = None
) -> Iterator[Dataset]:
    options.refuse("a Minari dataset")
    file = folder / "metadata.json"
    try:
        metadata = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise ValueError(f"{file.name} is not valid JSON: {error}") from None
    data_format = metadata.get("data_format", "hdf5")
    with ExitStack() as stack:
        if data_format == "hdf5":
            require("h5py", extra="data")
            import h5py

            from fastdt.data.readers.hdf5_groups import find_groups

            main_file = stack.enter_context(h5py.File(folder / _MAIN_FILE, "r"))
            metadata = dict(main_file.attrs) | metadata  # where old datasets keep it
            groups = find_groups(main_file, options)
            steps, tables = groups.steps, groups.tables()
        elif data_format in ("arrow", "parquet"):
            steps, tables = _arrow_episodes(folder, data_format)
        else:
            raise ValueError(f"Minari's data format {data_format!r} is not supported")
        spaces = {
            name: json.loads(metadata.get(f"{name[:-1]}_space", "{}"))
            for name in ("observations", "actions")
        }
        wanted = None if numbers is None else set(numbers)
        decoded = (
            (number, table | {name: _decode(table[name], space) for name, space in spaces.items()})
            for number, table in tables
            if wanted is None or number in wanted
        )
        action_type = spaces["actions"].get("type")
        observed, allowed = map(_like_gymnasium, spaces.values())
        stated = stated_spaces(**can_state(observation_space=observed, action_space=allowed))
        yield Dataset(
            steps,
            read_episodes(decoded, options, is_one_episode=True),
            discrete=action_type and action_type == "Discrete",
            environment=Environment(**_stated_env(metadata), **stated),
            split_by="Minari's episodes",
        )


def _stated_env(metadata: dict[str, Any]) -> dict[str, Any]:
    spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")
    # Wrappers cannot be rebuilt without running their code, and the id alone is another task.
    if not spec or spec.get("additional_wrappers"):
        return {}
    options = {name: x for name, x in (spec.get("kwargs") or {}).items() if name != "render_mode"}
    if spec.get("max_episode_steps"):
        options["max_episode_steps"] = spec["max_episode_steps"]
    return {"env_id": spec.get("id"), "env_options": options}


def _like_gymnasium(space: Space) -> Any:
    """An object with the class name and attributes of that space. Gymnasium need not be there."""
    if "type" not in space:
        return None
    fields = {"start": 0, "shape": ()} | space
    if "subspaces" in space:
        fields["spaces"] = {key: _like_gymnasium(x) for key, x in _subspaces(space).items()}
    elif space["type"] == "Box":
        fields |= {side: np.array(space[side]) for side in ("low", "high")}
    elif space["type"] == "MultiBinary":
        fields["shape"] = np.ravel(space["n"]).tolist()
    return type(space["type"], (SimpleNamespace,), {})(**fields)


def _subspaces(space: Space) -> dict[str, Space]:
    inner = space.get("subspaces", {})
    return inner if isinstance(inner, dict) else {str(i): each for i, each in enumerate(inner)}


def _decode(value: Any, space: Space) -> Any:
    """Restores what storage changed: Arrow flattens rows, and images may be JPEG files."""
    if isinstance(value, dict):
        by_key = _subspaces(space)
        return {key: _decode(part, by_key.get(key, {})) for key, part in value.items()}
    if space.get("type") != "Box" or value.shape[1:] == tuple(space["shape"]):
        return value
    if space["dtype"] == "uint8" and len(value) and bytes(value[0][:3]) == b"\xff\xd8\xff":
        require("PIL", extra="data")
        from PIL import Image

        return np.stack(
            [np.asarray(Image.open(io.BytesIO(row), formats=["JPEG"])) for row in value]
        )
    return value.reshape(len(value), *space["shape"])


def _arrow_episodes(folder: Path, data_format: str) -> tuple[int, Tables]:
    require("pyarrow", extra="arrow")
    import pyarrow.dataset

    def to_numpy(column: Any) -> Any:
        if pyarrow.types.is_struct(column.type):
            return {field.name: to_numpy(column.field(field.name)) for field in column.type}
        if pyarrow.types.is_fixed_size_list(column.type):
            return column.flatten().to_numpy().reshape(len(column), -1)
        return column.to_numpy(zero_copy_only=False)

    def open_episode(number: int) -> Any:
        parts = sorted((folder / str(number)).glob("part-*"))
        return pyarrow.dataset.dataset(parts, format=data_format)

    def read(number: int) -> tuple[int, dict[str, Any]]:
        padded = ["actions", "rewards", "terminations", "truncations"]  # to the observations' rows
        table = open_episode(number).to_table(["observations", *padded], use_threads=False)
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        return number, {
            name: to_numpy(column[:-1] if name in padded else column)
            for name, column in columns.items()
        }

    numbers = sorted(int(entry.name) for entry in folder.iterdir() if entry.name.isdecimal())
    return sum(open_episode(n).count_rows() - 1 for n in numbers), map(read, numbers)
