"""Prints the table of docs/speed.md. Use a quiet machine. To resume after a stop, run the same command again."""

import argparse
import hashlib
import json
import multiprocessing
import os
import platform
import sys
import time
from importlib.metadata import version
from multiprocessing.process import BaseProcess
from pathlib import Path

# Before NumPy, torch and JAX start their threads
os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NPROC"), "1"))
os.environ.update(JAX_PLATFORMS="cpu", RL_TOOLS_DISABLE_MKL="1")  # RLtools cannot have MKL beside torch.

from sb3_tdac.core.files import atomic_write
from scripts.speed import checkouts, evaluation, long_runs, minibatch, races, steps
from scripts.speed.timing import HEADINGS, Options

TABLES = {
    "STAC": (steps.compiled_step, steps.python_step, steps.predict, steps.widths),
    "TDAC": (minibatch.tdac_step, minibatch.products),
    "Time to a good policy": (races.compiled_race, races.python_race, races.replay_race),
    "The TDC family": (evaluation.tdc_update, evaluation.large_log),
    "Compilation": (checkouts.compilation,),
    "Long runs": (long_runs.own_loop, long_runs.long_run),
}
ROWS = {row.__name__: row for rows in TABLES.values() for row in rows}
# The long run takes half of the time, so these have another core meanwhile. What counts in them is the ratio.
BESIDE_THE_LONG_RUN = ("python_race", "tdc_update", "large_log", "compilation")


def machine() -> str:
    fields = dict(line.split("\t: ") for line in Path("/proc/cpuinfo").read_text().splitlines() if "\t: " in line)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "stable-baselines3", "gymnasium", "numba"))
    processor = fields.get("model name", platform.machine())
    return f"One thread of {processor}. Python {platform.python_version()}, {libraries}."


def fingerprint(options: Options) -> str:
    """Of all that the figures depend on, so that rows of different code or machines never share a table."""
    folders = [checkouts.ROOT / name for name in ("sb3_tdac", "envs", "scripts/speed")]
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(repr((options, machine(), sources)).encode()).hexdigest()[:12]


def measure(name: str, options: Options, path: Path) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The peers print, also from C++.
    lines = list(ROWS[name](options))
    with atomic_write(path) as file:
        file.write(json.dumps(lines).encode())


def start(name: str, options: Options, path: Path) -> BaseProcess:
    """In a process of its own, so that no row meets another's memory or threads, or falls with it."""
    print(f"{time.strftime('%X')} {name}", file=sys.stderr, flush=True)
    process = multiprocessing.get_context("fork").Process(target=measure, args=(name, options, path))
    process.start()
    return process


def measure_all(options: Options, paths: dict[str, Path]) -> None:
    background = None
    for name in sorted(paths, key=lambda name: (name in BESIDE_THE_LONG_RUN, name == "long_run")):
        process = start(name, options, paths[name])
        if name == "long_run":
            background = process
        else:
            process.join()
    if background:
        background.join()


def markdown(paths: dict[str, Path]) -> str:
    blocks = [machine()]
    for title, rows in TABLES.items():
        lines = [line for row in rows if row.__name__ in paths for line in json.loads(paths[row.__name__].read_text())]
        if lines:
            head, *body = (f"| {' | '.join(line)} |" for line in (HEADINGS, *lines))
            blocks += [f"### {title}", "\n".join([head, "|---" * len(HEADINGS) + "|", *body])]
    return "\n\n".join(blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--repeats", type=int, default=5, help="timings of each work, and seeds of each race")
    parser.add_argument("--smoke", action="store_true", help="do a hundredth of the work, only to see that it runs")
    parser.add_argument("--again", action="store_true", help="measure these rows even if they are stored")
    parser.add_argument("--out", type=Path, default=Path("results/speed"), help="folder for the finished rows")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    options = Options(args.repeats, 0.01 if args.smoke else 1)
    folder = args.out / fingerprint(options)
    paths = {name: folder / f"{name}.json" for name in args.rows}
    for path in paths.values() if args.again else ():
        path.unlink(missing_ok=True)
    measure_all(options, {name: path for name, path in paths.items() if not path.exists()})
    print("**A smoke test: these figures mean nothing.**\n\n" * args.smoke, end="")
    print(markdown({name: path for name, path in paths.items() if path.exists()}))
    if failed := [name for name, path in paths.items() if not path.exists()]:
        sys.exit(f"These rows failed, with the errors above, and are left out: {' '.join(failed)}")


if __name__ == "__main__":
    main()
