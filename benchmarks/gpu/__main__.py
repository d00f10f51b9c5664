"""`make gpu-check`: the GPU's tests, benchmarks and sanitizers, in stages that can each run alone.

Each row is printed as it comes, and every log and figure goes into one archive.
"""

import argparse
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from benchmarks.gpu.jobs import run
from benchmarks.gpu.stages import STAGES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "stages",
        nargs="*",
        default=list(STAGES),
        help=f"in order, from: {', '.join(STAGES)}. Those joined by + run together.",
    )
    parser.add_argument("--out", type=Path, default=Path("build"), help="the archive's folder")
    parser.add_argument("--seconds", type=int, default=480, help="the limit of each job")
    parser.add_argument("--only", default="", help="keeps the jobs whose names contain this")
    parser.add_argument(
        "--rehearse", action="store_true", help="with no GPU: tiny sizes in Triton's interpreter"
    )
    parser.add_argument("--quick", action="store_true", help="only the first job of each stage")
    arguments = parser.parse_args()
    arguments.stages = [group.split("+") for group in arguments.stages]
    if unknown := {name for group in arguments.stages for name in group} - STAGES.keys():
        parser.error(f"there is no stage {min(unknown)!r}")
    if arguments.rehearse == torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU and a PyTorch with CUDA, or --rehearse and no GPU")
    return arguments


def check(arguments: argparse.Namespace, logs: Path) -> list[str]:
    """Returns the names of the jobs that failed."""
    failed = []
    for group in arguments.stages:
        print(f"\n== {' + '.join(group)}", flush=True)
        jobs = [
            job
            for name in group
            for job in STAGES[name](arguments.rehearse)[: 1 if arguments.quick else None]
            if arguments.only in job.name
        ]
        # More jobs than cores, since a benchmark that has compiled waits for the others.
        with ThreadPoolExecutor(2 * len(os.sched_getaffinity(0))) as pool:
            for future in as_completed(pool.submit(run, j, logs, arguments.seconds) for j in jobs):
                row = future.result()
                print(row, flush=True)
                failed += [row.name] * (row.verdict == "FAIL")
                # Written anew after each row, since a rented machine can stop at any time.
                shutil.make_archive(str(arguments.out / "gpu-check"), "gztar", logs)
    return failed


def main() -> None:
    arguments = parse_arguments()
    if arguments.rehearse:
        os.environ["TRITON_INTERPRET"] = os.environ["FASTDT_REHEARSAL"] = "1"
    machine = "A rehearsal" if arguments.rehearse else torch.cuda.get_device_name()
    print(f"{machine}, PyTorch {torch.__version__}; logs in {arguments.out}/gpu-check.tar.gz")
    with tempfile.TemporaryDirectory() as logs:
        failed = check(arguments, Path(logs))
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
