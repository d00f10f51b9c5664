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
        from fastdt.data.readers.lerobot_tables import read_rows

        numeric = [*self._vectors, *self._roles.actions, *self._roles.others.values()]
        numeric += ["timestamp"] * bool(self._cameras)
        for episodes, columns, encoded in read_rows(
            self._meta, self.episodes, numeric, self._images
        ):
            lengths = np.array([episode.length for episode in episodes])
            starts = [0, *lengths.cumsum()]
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
        return images.resized_frame(frame, self._options.image_size)

    def _video(self, camera: str, file: str) -> "Video":
        from fastdt.data.readers.video import Video

        if camera in self._videos and self._videos[camera].name != file:
            self._videos.pop(camera).close()
        if camera not in self._videos:
            self._videos[camera] = Video(self._meta.file(file), file, self._meta.fps)
        return self._videos[camera]

    def _decode(self, data: bytes | None, path: str) -> Array:
        """[height, width, channels], from an image's bytes or from the file that it names."""
        from PIL import Image

        source = io.BytesIO(data) if data else self._meta.file(path)
        with Image.open(source, formats=["PNG", "JPEG", "TIFF"]) as image:
            is_plain = image.mode in ("RGB", "L", "I", "I;16", "F")  # the last three are depths
            return np.atleast_3d(np.asarray(image if is_plain else image.convert("RGB")))


def _stack(name: str, frames: Iterable[Array], length: int) -> Array:
    for step, frame in enumerate(frames):
        if step == 0:
            check_fits_in_memory(name, length * frame.nbytes, ". Pass image_size to shrink it")
            stack = np.empty((length, *frame.shape), frame.dtype)
        if frame.shape != stack.shape[1:]:
            raise ValueError(f"{name} changes from {stack.shape[1:]} to {frame.shape}")
        stack[step] = frame
    return stack
