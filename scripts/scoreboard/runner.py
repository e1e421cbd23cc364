"""Runs the seeds that are not yet stored. Each run is saved as it ends, so the same command resumes."""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import sb3_tdac
from scripts.scoreboard import learners, results
from scripts.scoreboard.results import PUBLISHED, Result, Row
from scripts.tasks.catalog import TASKS

CHECKOUT = Path(sb3_tdac.__file__).resolve().parents[1]


def _run_seeds(empty: Result, seeds: list[int], out: Path) -> None:
    for seed in seeds:
        results.append(out, replace(empty, runs={seed: learners.run(empty.row, seed)}))
    print(f"{empty.row.task}, {empty.row.variant}: seeds up to {seeds[-1]} are done", file=sys.stderr, flush=True)


def run_rows(
    rows: dict[Row, int | None], label: str | None, first_seed: int, n_workers: int, out: Path
) -> list[Result]:
    """:param rows: With the number of seeds of each, or ``None`` for the usual one."""
    origin = results.commit_of(CHECKOUT), results.machine()
    label = label or origin[0]
    stored, shared, alone = results.read(PUBLISHED, out), [], []
    for row, n_seeds in rows.items():
        is_quick = TASKS[row.task].is_quick
        old = stored.get((label, row))
        done = old.runs if old and (old.commit, old.machine) == origin else {}
        wanted = range(first_seed, first_seed + (n_seeds or (30 if is_quick else 3)))
        seeds = [seed for seed in wanted if seed not in done]
        # Each process compiles a simulator anew, so one takes all of its seeds. A search may use every core itself.
        batches = [seeds] if is_quick and seeds else [[seed] for seed in seeds]
        jobs = alone if (row.learner == "search" and row.arguments.get("workers") != 1) or n_workers == 1 else shared
        jobs += [(Result(label, row, *origin), batch, out) for batch in batches]
    if shared:
        with ProcessPoolExecutor(n_workers, get_context("spawn")) as pool:
            list(pool.map(_run_seeds, *zip(*shared, strict=True)))
    for job in alone:
        _run_seeds(*job)
    stored = results.read(PUBLISHED, out)
    return [stored[label, row] for row in rows]
