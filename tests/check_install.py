"""Installs the last commit into new environments, as a user would, and tries each.

    python -m tests.check_install [--python PYTHON ...] [--from wheel git] [--core-only]

It downloads packages and compiles the extensions, so `make test` leaves it out. It needs only the
standard library.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ["wheel", "git"]
EXTRAS_PYTHON = (ROOT / ".python-version").read_text().strip()  # on which every extra installs
MAX_CORE_MEGABYTES = 150
ACT = """
import fastdt, numpy as np, pathlib, sys
package = pathlib.Path(fastdt.__file__).parent
assert package.is_relative_to(sys.prefix), package
policy = fastdt.Policy.load(package / "bundled" / "hopper.safetensors")
actions = [policy.act(np.ones(11), 1.0) for _ in range(30)]
copy = fastdt.Policy.load(policy.save("hopper"))
assert np.allclose(actions, [copy.act(np.ones(11), 1.0) for _ in range(30)], atol=1e-5)
assert 0 < np.abs(actions).max() <= 1

buffer = fastdt.TrajectoryBuffer(100)
buffer.add_episode(np.ones((30, 11)), np.array(actions), np.ones(30), terminated=True)
assert buffer.sample(4, 5).actions.shape == (4, 5, 3)
buffer.save("episodes")
"""
NEEDS_EXTRA = {
    "envs": "demo",
    "onnx": "convert hopper hopper.onnx",
    "train": "train episodes --out run",
}


def run(folder, *command, succeeds=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if (result.returncode == 0) != succeeds:
        sys.exit(f"{command} gave status {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


def report_of(folder, line):
    return json.loads(run(folder, "env/bin/fastdt", *line.split(), "--json").stdout)


def build(python, source, folder):
    """A URL to install. The wheel is made from the sdist, which must therefore be complete."""
    run(folder, "git", "clone", ROOT, "clone")
    if source == "git":
        return f"git+{(folder / 'clone').as_uri()}"
    run(folder, python, "-m", "venv", "tools")
    run(folder, "tools/bin/pip", "install", "build")
    run(folder, "tools/bin/python", "-m", "build", "--outdir", ".", "clone")
    (wheel,) = folder.glob("*.whl")
    return wheel.as_uri()


def check_core(python, url, folder):
    run(folder, python, "-m", "venv", "env")
    run(folder, "env/bin/pip", "install", url)
    megabytes = int(run(folder, "du", "-sk", "env").stdout.split()[0]) * 1024 / 1e6
    print(f"  the environment takes {megabytes:.0f} MB, pip included", flush=True)
    assert megabytes < MAX_CORE_MEGABYTES

    run(folder, "env/bin/python", "-c", ACT)
    run(folder, "env/bin/fastdt", "--help")
    assert report_of(folder, "inspect episodes")["steps"] == 30
    assert report_of(folder, "bench hopper --steps 20")["latency_us"]["fastdt"]["paced"]["p50"] > 0
    print("  it acts, samples a buffer, and runs inspect and bench", flush=True)

    for extra, line in NEEDS_EXTRA.items():
        message = run(folder, "env/bin/fastdt", *line.split(), succeeds=False).stderr
        assert message.endswith(f"pip install 'fastdt[{extra}]'\n"), message
        assert message.count("\n") == 1, message
    print("  a missing extra names its install command", flush=True)


def check_all(folder):
    """Adds every extra to the core, by the command that a missing one names."""
    run(folder, "env/bin/pip", "install", "--no-compile", "fastdt[all]")
    run(folder, "env/bin/pip", "check")
    demo = report_of(folder, "demo")
    assert demo["largest_difference"] < 1e-4 and max(demo["returns"]) > 2000, demo

    report_of(folder, "collect hopper --episodes 2 --out played")
    trained = report_of(folder, "train played --env Hopper-v4 --steps 5 --eval-every 5 --out run")
    assert trained["steps"] == 5 and trained["mean_return"] > 0, trained
    print("  with every extra, it runs the demo and trains", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--python",
        dest="pythons",
        nargs="+",
        default=["python3.14", "python3.15"],
        help="commands or absolute paths",
    )
    parser.add_argument("--from", dest="sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--core-only", action="store_true", help="install no extras (8 GB)")
    options = parser.parse_args()
    for python in options.pythons:
        for source in options.sources:
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                version = run(folder, python, "-V").stdout.split()[1]
                print(f"Python {version}, from {source}:", flush=True)
                check_core(python, build(python, source, folder), folder)
                if version.startswith(f"{EXTRAS_PYTHON}.") and not options.core_only:
                    check_all(folder)


if __name__ == "__main__":
    main()
