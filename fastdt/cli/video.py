"""`fastdt eval --video`"""

import ctypes
import multiprocessing
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from fastdt._util.extras import require
from fastdt._util.files import atomic_write
from fastdt.checkpoint import Checkpoint
from fastdt.policy import Policy

FRAMES_A_SECOND = 50


def check_can_record(file: Path) -> None:
    require("imageio_ffmpeg", extra="video")
    if file.suffix.lower() != ".mp4":
        raise ValueError(f"--video must name an .mp4 file, not {file}")


def record(
    checkpoint: Checkpoint, env: str, options: dict[str, Any], seed: int, file: Path
) -> float:
    """Films one episode and returns its return, in a child: MuJoCo exits if it cannot draw."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as child:
        draft = Path(folder, "episode.mp4")
        try:
            total = child.submit(_film, checkpoint, env, options, seed, draft).result()
        except BrokenProcessPool:
            raise OSError(
                f"{env} could not draw. MuJoCo needs OpenGL: on Debian or Ubuntu, install "
                "libegl1, libopengl0 and libgl1-mesa-dri"
            ) from None
        with draft.open("rb") as source, atomic_write(file) as target:
            shutil.copyfileobj(source, target)
    return total


def _film(
    checkpoint: Checkpoint, env: str, options: dict[str, Any], seed: int, file: Path
) -> float:
    # EnvPool's wheel has private copies of these, which its own MuJoCo does not recognise.
    for library in ("libEGL.so.1", "libOpenGL.so.0"):
        with suppress(OSError):  # other environments draw without them
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    import imageio.v2 as imageio

    from fastdt.envs import make_envs, rollout

    total = 0.0
    with (
        redirect_stdout(sys.stderr),
        closing(make_envs(env, 1, seed, **options | {"render_mode": "rgb_array"})) as envs,
        imageio.get_writer(file, fps=FRAMES_A_SECOND, macro_block_size=2) as writer,
    ):
        for step in rollout(Policy(checkpoint, num_envs=1, seed=seed), envs, episodes=1):
            writer.append_data(envs.render())
            total += float(step.rewards[0])
    return total
