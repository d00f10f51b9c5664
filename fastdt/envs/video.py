"""Recording one episode as a video."""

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

from fastdt._util.files import atomic_write
from fastdt.checkpoint import Checkpoint
from fastdt.envs.adapters import make_envs
from fastdt.envs.rollout import rollout
from fastdt.policy import Policy

FRAMES_PER_SECOND = 50


def record_video(
    checkpoint: Checkpoint, env: str, options: dict[str, Any], seed: int, file: Path
) -> float:
    """Returns the episode's return. It runs in a child, because MuJoCo exits if it cannot draw."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as child:
        draft = Path(folder, "episode.mp4")
        try:
            total = child.submit(_render_episode, checkpoint, env, options, seed, draft).result()
        except BrokenProcessPool:
            raise OSError(
                f"{env} could not draw. MuJoCo needs OpenGL: on Debian or Ubuntu, install "
                "libegl1, libopengl0 and libgl1-mesa-dri"
            ) from None
        with draft.open("rb") as source, atomic_write(file) as target:
            shutil.copyfileobj(source, target)
    return total


def _render_episode(
    checkpoint: Checkpoint, env: str, options: dict[str, Any], seed: int, file: Path
) -> float:
    # Load the system's OpenGL first, because MuJoCo does not recognise the copy in EnvPool's wheel.
    for library in ("libEGL.so.1", "libOpenGL.so.0"):
        with suppress(OSError):  # other environments draw without them
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    import imageio.v2 as imageio

    total = 0.0
    with (
        redirect_stdout(sys.stderr),
        closing(make_envs(env, 1, seed, **options | {"render_mode": "rgb_array"})) as envs,
        imageio.get_writer(file, fps=FRAMES_PER_SECOND, macro_block_size=2) as writer,
    ):
        for step in rollout(Policy(checkpoint, num_envs=1, seed=seed), envs, episodes=1):
            writer.append_data(envs.render())
            total += float(step.rewards[0])
    return total
