"""LeRobot datasets: Parquet tables with a row a frame, and a video for each camera."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdt._util.extras import require
from fastdt._util.memory import check_fits_in_memory
from fastdt.data import images
from fastdt.data.arrays import Array, Parts, as_flags, take_rows
from fastdt.data.environment import Environment
from fastdt.data.episodes import EpisodeBlock
from fastdt.data.readers.flags import is_terminated
from fastdt.data.readers.lerobot_meta import INFO, Episode, Metadata
from fastdt.data.readers.names import END_FLAGS
from fastdt.data.readers.rewards import step_rewards
from fastdt.data.readers.tables import Dataset, ReadOptions
from fastdt.data.store import block_ranges
from fastdt.spec import Space

if TYPE_CHECKING:
    from fastdt.data.readers.video import Video


def recognises(path: Path) -> bool:
    return (path / INFO).is_file()


@contextmanager
def open_dataset(path: Path, options: ReadOptions) -> Iterator[Dataset]:
    options.refuse("a LeRobot dataset", but=("observations", "actions"))
    require("pyarrow", extra="lerobot")
    with ExitStack() as stack:
        reader = _Reader(Metadata(path), options)
        stack.callback(reader.close)
        steps = sum(episode.length for episode in reader.episodes)
        yield Dataset(steps, reader.blocks(), None, reader.environment(), "episode_index")


class _Reader:
    def __init__(self, meta: Metadata, options: ReadOptions) -> None:
        self._meta, self._options, self._roles = meta, options, meta.roles(options)
        self._vectors, self._images, self._cameras = (
            [name for name in self._roles.observations if meta.kind(name) == kind]
            for kind in ("numbers", "image", "video")
        )
        require(*["PIL"] * bool(self._images), *["av"] * bool(self._cameras), extra="lerobot")
        self.episodes = meta.episodes(self._cameras)
        self._videos: dict[str, Video] = {}  # each camera's open file

    def environment(self) -> Environment:
        names = {name: self._meta.channel_names(name) for name in self._vectors}
        actions = [self._meta.channel_names(name) for name in self._roles.actions]
        return Environment(
            observation_names={name: each for name, each in names.items() if each},
            action_names=tuple(itertools.chain(*actions)) if all(actions) else (),
            has_rewards=bool(self._roles.others.keys() & {"rewards", "success"}),
        )

    def blocks(self) -> Iterator[EpisodeBlock]:
        for file, group in itertools.groupby(self.episodes, lambda episode: episode.table):
            episodes = list(group)
            columns, encoded = self._read_table(file, episodes)
            lengths = np.array([episode.length for episode in episodes])
            starts = np.r_[0, lengths.cumsum()]
            ranges = block_ranges(lengths, sum(column[0].nbytes for column in columns.values()))
            if self._images or self._cameras:  # one episode at a time
                ranges = itertools.pairwise(range(len(starts)))
            for first, stop in ranges:
                rows = slice(starts[first], starts[stop])
                part = take_rows(columns, rows)
                pictures = self._pictures(episodes[first], part, encoded[rows])
                yield self._block(episodes[first].number, part, pictures, lengths[first:stop])

    def close(self) -> None:
        for video in self._videos.values():
            video.close()

    def _read_table(self, file: Path, episodes: list[Episode]) -> tuple[Parts, Any]:
        """The rows of these episodes: their numbers, and their images, which are still encoded."""
        from fastdt.data.readers.frame_cells import Cells
        from fastdt.data.readers.frame_files import read_parquet

        roles, name = self._roles, str(file.relative_to(self._meta.root))
        numeric = {"episode_index", *self._vectors, *roles.actions, *roles.others.values()}
        numeric |= {"timestamp"} if self._cameras else set()
        sheet = read_parquet(self._meta.checked(file), [*numeric, *self._images])._replace(
            file=name
        )
        cells, columns = Cells([sheet]), {}
        rows = _find_rows(cells.labels("episode_index"), episodes, name)
        for column in sorted(numeric):
            values, missing = cells.numbers(column)
            if missing[rows].any():
                row = rows.start + int(missing[rows].argmax())
                raise ValueError(f"{sheet.locate(column, row)} is empty or not finite")
            columns[column] = (values if values.ndim > 1 else values[:, None])[rows]
        fields = [f"{image}.{field}" for image in self._images for field in ("bytes", "path")]
        return columns, sheet.table.select(fields)[rows]

    def _block(self, number: int, columns: Parts, pictures: Parts, lengths: Array) -> EpisodeBlock:
        others, lasts = self._roles.others, lengths.cumsum() - 1
        flags = {
            r: as_flags(others[r], columns[others[r]][lasts]) for r in END_FLAGS if r in others
        }
        actions = [columns[name].reshape(lengths.sum(), -1) for name in self._roles.actions]
        outcomes = {role: columns[name] for role, name in others.items()}
        return EpisodeBlock(
            observations={name: columns[name] for name in self._vectors} | pictures,
            final_observations=None,
            has_final=np.zeros(len(lengths), bool),
            actions=np.hstack(actions) if len(actions) > 1 else actions[0],
            rewards=step_rewards(others, outcomes, lengths),
            lengths=lengths,
            terminated=np.broadcast_to(
                is_terminated(flags, lengths == self._options.time_limit), lengths.shape
            ),
            first_number=number,
        )

    def _pictures(self, episode: Episode, columns: Parts, encoded: Any) -> Parts:
        cells = encoded.to_pydict()
        frames: dict[str, Iterable[Array]] = {
            name: map(self._decode, cells[f"{name}.bytes"], cells[f"{name}.path"])
            for name in self._images
        }
        for name, (file, start) in episode.videos.items():
            times = start + columns["timestamp"][:, 0].astype(float)
            frames[name] = self._video(name, file).frames(times)
        return {
            name: _stack(
                f"{name} of episode {episode.number}", map(self._fit, each), episode.length
            )
            for name, each in frames.items()
        }

    def _fit(self, frame: Array) -> Array:
        """Resizes a frame at once, since an episode at a camera's own size can take gigabytes."""
        if not (size := self._options.image_size):
            return frame
        space = Space("", (*size, frame.shape[2]), "image", channels_last=True)
        return images.resized_images(frame[None], space)[0]

    def _video(self, camera: str, file: Path) -> "Video":
        from fastdt.data.readers.video import Video

        if camera in self._videos and self._videos[camera].path != file:
            self._videos.pop(camera).close()
        if camera not in self._videos:
            self._videos[camera] = Video(self._meta.checked(file), self._meta.fps)
        return self._videos[camera]

    def _decode(self, data: bytes | None, path: str) -> Array:
        """[height, width, channels], from an image's bytes or from the file that it names."""
        from PIL import Image

        source = io.BytesIO(data) if data else self._meta.checked(self._meta.inside(path))
        with Image.open(source, formats=["PNG", "JPEG", "TIFF"]) as image:
            is_plain = image.mode in ("RGB", "L", "I", "I;16", "F")  # the last three are depths
            return np.atleast_3d(np.asarray(image if is_plain else image.convert("RGB")))


def _find_rows(indices: Array, episodes: list[Episode], file: str) -> slice:
    """Where the episodes lie in their table, one after another."""
    numbers, lengths = np.array([(episode.number, episode.length) for episode in episodes]).T
    start = int((indices == numbers[0]).argmax()) if len(indices) else 0
    ends = start + lengths.cumsum()
    changes = np.r_[np.flatnonzero(np.diff(indices[start:])) + start + 1, len(indices)]
    for episode, end, change in zip(episodes, ends, itertools.chain(changes, [-1]), strict=False):
        if end != change or not episode.length or indices[end - 1] != episode.number:
            raise ValueError(
                f"the metadata gives episode {episode.number} {episode.length:,} consecutive rows "
                f"of {file}, which has {(indices == episode.number).sum():,} of that episode"
            )
    return slice(start, ends[-1])


def _stack(name: str, frames: Iterable[Array], length: int) -> Array:
    for step, frame in enumerate(frames):
        if step == 0:
            check_fits_in_memory(name, length * frame.nbytes, ". Pass image_size to shrink it")
            stack = np.empty((length, *frame.shape), frame.dtype)
        if frame.shape != stack.shape[1:]:
            raise ValueError(f"{name} changes from {stack.shape[1:]} to {frame.shape}")
        stack[step] = frame
    return stack
