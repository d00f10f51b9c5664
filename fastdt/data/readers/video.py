"""The frames of an MP4 file at given times."""

import math
from collections.abc import Iterator
from pathlib import Path

import av

from fastdt.data.arrays import Array

_SEEK_BEYOND = 1.0  # seconds. A shorter gap is quicker to decode through.


class Video:
    """Keeps its place between calls, so a file of many episodes is decoded in one pass."""

    def __init__(self, path: Path, name: str, fps: float) -> None:
        self.name = name  # for messages
        # With the format fixed, the file cannot be a playlist that leads to other files or URLs.
        self._container = av.open(str(path.absolute()), format="mp4")
        self._stream = self._container.streams.video[0]
        self._stream.cctx.thread_type = "AUTO"
        # Half a frame: at most one frame is this near, and it is then the nearest.
        self._tolerance = 0.5 / max(fps, float(self._stream.average_rate or 0))
        self._decoded = self._container.decode(self._stream)
        self._frame: av.VideoFrame | None = None
        self._time = -self._tolerance * 2  # of that frame

    def frames(self, times: Array) -> Iterator[Array]:
        """[height, width, 3] of RGB bytes, for each time in seconds."""
        for time in times.tolist():
            if not -self._tolerance <= time - self._time <= _SEEK_BEYOND:
                self._seek(time)
            while self._time < time - self._tolerance:
                self._frame = next(self._decoded, None)
                stamp = None if self._frame is None else self._frame.time
                self._time = math.inf if stamp is None else stamp
            if self._frame is None or self._time > time + self._tolerance:
                raise ValueError(f"{self.name} has no frame at {time:.3f} s")
            yield self._frame.to_ndarray(format="rgb24")

    def _seek(self, time: float) -> None:
        """To the last key frame before this time."""
        earliest = max(time - self._tolerance, 0)
        self._container.seek(int(earliest / self._stream.time_base), stream=self._stream)
        self._decoded = self._container.decode(self._stream)
        self._frame, self._time = None, -math.inf

    def close(self) -> None:
        self._container.close()
