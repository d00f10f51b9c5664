"""A LeRobot dataset's `meta` folder: its features, and which files hold each episode.

In version 2 an episode has files of its own. In version 3 it is a range of shared ones.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastdt.data.readers.downloads import first_bytes
from fastdt.data.readers.names import END_FLAGS, choose, role_of
from fastdt.data.readers.rewards import check_no_rewards
from fastdt.data.readers.tables import ReadOptions

INFO = "meta/info.json"
_FIELD = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")  # str.format would also reach into attributes
_NUMERIC = re.compile(r"bool|u?int\d+|float\d+")


class Episode(NamedTuple):
    number: int
    length: int
    table: str
    videos: dict[str, tuple[str, float]]  # by feature: the file, and the episode's start in it


class Roles(NamedTuple):
    """The names of the features to read."""

    observations: list[str]
    actions: list[str]
    others: dict[str, str]  # by role: the rewards or the success flag, and the end flags


class Metadata:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._info = _parse(INFO, self.file(INFO).read_bytes())
        self.version = self._info.get("codebase_version")
        if self.version not in ("v2.0", "v2.1", "v3.0"):
            raise ValueError(
                f"LeRobot's format {self.version} is not supported, only v2.0, v2.1 and v3.0"
            )
        if (storage := self._info.get("storage_format") or "lerobot") != "lerobot":
            raise ValueError(f"it is stored as {storage}, but only Parquet and MP4 are supported")
        self.features: dict[str, dict[str, Any]] = self._info["features"]
        self.fps = float(self._info["fps"])
        if not 0 < self.fps < math.inf:
            raise ValueError(f"fps in {INFO} must be positive, not {self.fps}")

    def kind(self, name: str) -> str:
        """One of "numbers", "image" and "video", or the type of a feature that cannot be read."""
        dtype = self.features[name]["dtype"]
        return "numbers" if _NUMERIC.fullmatch(dtype) else dtype

    def channel_names(self, name: str) -> tuple[str, ...]:
        """Empty unless the dataset names each of the values. It may name the axes instead."""
        names = tuple(_leaves(self.features[name].get("names")))
        return names if len(names) == math.prod(self.features[name]["shape"]) else ()

    def roles(self, options: ReadOptions) -> Roles:
        names = [name for name in self.features if options.rename.get(name, name)]
        readable = [name for name in names if self.kind(name) in ("numbers", "image", "video")]
        numeric = [name for name in names if self.kind(name) == "numbers"]
        others = _rewards_and_flags(numeric, options)
        observations = options.observations or _usual("observations", readable, "observation")
        actions = options.actions or _usual("actions", numeric, "action")
        roles = Roles(
            choose("observations", observations, readable),
            choose("actions", actions, numeric),
            others,
        )
        if name := next(filter(self._is_depth_video, roles.observations), None):
            raise ValueError(
                f"{name} is a video of quantised depths, which fastdt does not decode. Choose "
                f"other features with observations=, or pass rename={{{name!r}: None}}"
            )
        if not others.keys() & {"rewards", "success"}:
            check_no_rewards(dict.fromkeys(numeric), {*roles.observations, *roles.actions}, 0)
        return roles

    def episodes(self, videos: Sequence[str]) -> list[Episode]:
        """With the files of these video features."""
        found = self._shared_files(videos) if self.version == "v3.0" else self._own_files(videos)
        episodes = sorted(found, key=lambda episode: episode.number)
        if len({episode.number for episode in episodes}) < len(episodes):
            raise ValueError("its metadata lists an episode twice")
        return episodes

    def file(self, name: str) -> Path:
        """A file that the metadata names. Links are followed: the Hugging Face cache has them."""
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"it refers to {name}, which is outside its folder")
        if not (path := self._root / name).is_file():
            advice = ". Download it, or leave its camera out with observations="
            raise ValueError(f"{name} is missing" + advice * name.endswith(".mp4"))
        first_bytes(path, name)
        return path

    def _is_depth_video(self, name: str) -> bool:
        feature = self.features[name]
        details = (feature.get("video_info") or {}) | (feature.get("info") or {})
        is_depth = details.get("is_depth_map") or details.get("video.is_depth_map")
        return bool(is_depth) and self.kind(name) == "video"

    def _own_files(self, videos: Sequence[str]) -> Iterator[Episode]:
        name = "meta/episodes.jsonl"
        for line in filter(bytes.strip, self.file(name).read_bytes().splitlines()):
            entry = _parse(name, line)
            index = entry["episode_index"]
            place = {"episode_index": index, "episode_chunk": index // self._info["chunks_size"]}
            files = {key: (self._path("video_path", video_key=key, **place), 0.0) for key in videos}
            yield Episode(index, entry["length"], self._path("data_path", **place), files)

    def _shared_files(self, videos: Sequence[str]) -> Iterator[Episode]:
        import pyarrow.parquet

        paths: dict[tuple[str, int, int], str] = {}

        def locate(row: Mapping[str, Any], key: str = "") -> str:
            prefix = f"videos/{key}" if key else "data"
            chunk, file = row[f"{prefix}/chunk_index"], row[f"{prefix}/file_index"]
            if (place := (key, chunk, file)) not in paths:
                template = "video_path" if key else "data_path"
                paths[place] = self._path(
                    template, video_key=key, chunk_index=chunk, file_index=file
                )
            return paths[place]

        if not (files := sorted(self._root.glob("meta/episodes/*/*.parquet"))):
            raise ValueError("meta/episodes is empty, as when a recording was not finalised")
        for file in files:
            with pyarrow.parquet.ParquetFile(self.file(str(file.relative_to(self._root)))) as table:
                needed = [n for n in table.schema_arrow.names if not n.startswith("stats/")]
                rows = table.read(needed).to_pylist()
            for row in rows:
                clips = {k: (locate(row, k), row[f"videos/{k}/from_timestamp"]) for k in videos}
                yield Episode(row["episode_index"], row["length"], locate(row), clips)

    def _path(self, template: str, **fields: Any) -> str:
        return _FIELD.sub(lambda m: format(fields[m[1]], m[2] or ""), self._info[template])


def _parse(name: str, text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None


def _rewards_and_flags(names: Sequence[str], options: ReadOptions) -> dict[str, str]:
    """By role. LeRobot names what a step led to `next.reward` or `next.done`."""
    chosen = {role: x for role in ("rewards", "success") if (x := getattr(options, role))}
    found = {role: choose(role, [pattern], names) for role, pattern in chosen.items()}
    for name in names:
        role = role_of(options.rename.get(name, name.removeprefix("next.")))
        if role in END_FLAGS or (role == "rewards" and not chosen):
            found.setdefault(role, []).append(name)
    for role, (first, *others) in found.items():
        if others:
            raise ValueError(
                f"{first!r} and {others[0]!r} could both be the {role}: "
                f"leave one out, as with rename={{{first!r}: None}}"
            )
    return {role: name for role, (name,) in found.items()}


def _usual(option: str, names: Sequence[str], word: str) -> list[str]:
    """The feature of this name, or else all that begin with it."""
    whole = [name for name in names if name in (word, option)]
    parts = [name for name in names if name.startswith((f"{word}.", f"{option}."))]
    if found := whole[:1] if whole and option == "actions" else whole + parts:
        return found
    raise ValueError(
        f"no feature is named {word} or {word}.*, so choose some with {option}=. "
        f"There are: {', '.join(names)}"
    )


def _leaves(names: Any) -> Iterator[str]:
    """Names come as a list, or in groups such as {"motors": [...]}."""
    if isinstance(names, str):
        yield names
    elif isinstance(names, list | dict):
        for part in names.values() if isinstance(names, dict) else names:
            yield from _leaves(part)
