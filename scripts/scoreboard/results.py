"""
The results. A file has one line of JSON for each row, with its commit, its machine and its runs by seed.

New runs are appended to a file that git ignores, and ``publish`` moves them into the committed one.
"""

import ast
import hashlib
import json
import math
import os
import platform
import subprocess
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scripts.scoreboard.anchors import breaks_limit, score
from scripts.tasks.catalog import TASKS

PUBLISHED = Path(__file__).with_name("results.jsonl")
BAD = 0.9  # A run that scores less is bad.


class Row(NamedTuple):
    """
    A learner on a task.

    :param settings: Further arguments of the learner, each as ``name=value``.
    """

    task: str
    learner: str
    budget: int
    n_envs: int = 1
    settings: tuple[str, ...] = ()
    to_target: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        pairs = (setting.partition("=") for setting in self.settings)
        return {name: ast.literal_eval(text) for name, _, text in pairs}

    @property
    def variant(self) -> str:
        """The learner, with all that is not its default."""
        parts = [self.learner, *self.settings]
        if self.n_envs > 1:
            parts.append(f"{self.n_envs} environments")
        if self.to_target:
            parts.append("to the target")
        return ", ".join(parts)


@dataclass
class Result:
    label: str
    row: Row
    commit: str
    machine: str
    runs: dict[int, dict[str, Any]] = field(default_factory=dict)

    def values(self) -> np.ndarray:
        """By seed. A run that failed, or that breaks the task's limit, is worth minus infinity."""
        task, values = TASKS[self.row.task], []
        for _, run in sorted(self.runs.items()):
            has_failed = run["value"] is None or breaks_limit(task, run.get("limited", 0))
            values.append(-math.inf if has_failed else run["value"])
        return np.array(values)

    def scores(self) -> np.ndarray:
        return np.array([score(self.row.task, value) for value in self.values()])

    def each(self, key: str) -> np.ndarray:
        return np.array([run.get(key, 0) for _, run in sorted(self.runs.items())])

    def steps_to_target(self) -> np.ndarray:
        return np.where(self.values() >= TASKS[self.row.task].target, self.each("steps"), math.inf)

    def line(self) -> str:
        origin = {"commit": self.commit, "machine": self.machine}
        return json.dumps({"label": self.label, **self.row._asdict(), **origin, "runs": self.runs}) + "\n"


Results = dict[tuple[str, Row], Result]


def read(*paths: Path) -> Results:
    """A later line adds its runs to a row, or replaces the row if its commit or machine differs."""
    results: Results = {}
    for line in (line for path in paths if path.exists() for line in path.read_text().splitlines()):
        stored = json.loads(line)
        row = Row(**{name: stored[name] for name in Row._fields} | {"settings": tuple(stored["settings"])})
        new = Result(stored["label"], row, stored["commit"], stored["machine"])
        old = results.get((new.label, row))
        if old is None or (old.commit, old.machine) != (new.commit, new.machine):
            results[new.label, row] = new
        results[new.label, row].runs |= {int(seed): run for seed, run in stored["runs"].items()}
    return {key: result for key, result in results.items() if result.row.task in TASKS}


def append(path: Path, result: Result) -> None:
    """In one write, so that workers can share the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        file.write(result.line().encode())


def in_order(results: list[Result]) -> list[Result]:
    """That of the tasks. The labels of one row keep their order, which in the committed file is that of publishing."""
    places = {name: place for place, name in enumerate(TASKS)}
    return sorted(results, key=lambda result: (places[result.row.task], result.row))


def write(path: Path, results: list[Result]) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text("".join(result.line() for result in in_order(results)))
    os.replace(draft, path)


def commit_of(checkout: Path) -> str:
    """The last commit that changed the packages, and a digest of any changes to them since."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", "-C", checkout, *arguments, "--", "sb3_tdac", "envs"], capture_output=True).stdout

    commit = git("log", "-1", "--format=%h").decode().strip()
    if commit and not git("status", "--porcelain"):
        return commit
    sources = sorted(path for folder in ("sb3_tdac", "envs") for path in (checkout / folder).rglob("*.py"))
    return f"{commit}+{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:7]}"


def machine() -> str:
    processor, facts = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    for line in facts.read_text().splitlines() if facts.exists() else ():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numba", "torch", "gymnasium"))
    return f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}, {libraries}"
