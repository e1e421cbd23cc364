"""Results as Markdown: for the terminal, and for the marked places in the docs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from scripts.scoreboard import statistics
from scripts.scoreboard.anchors import anchors
from scripts.scoreboard.results import BAD, Result, in_order
from scripts.tasks.catalog import TASKS, Task

DOCS = Path(__file__).parents[2] / "docs"
MARKED = re.compile(r"(<!-- scoreboard: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _tier(task: Task) -> str:
    return "quick" if task.is_quick else "slow"


def _use(task: Task) -> str:
    return "held-out" if task.is_held_out else "tuning"


def select(patterns: Sequence[str]) -> list[Task]:
    """
    The tasks that the patterns name. A pattern is a task's name, with wildcards if you like, or else a family or a
    group. ``a+b`` is what both name. ``family:a`` is the family, where a task has its name too.
    """

    def is_named(task: Task, word: str) -> bool:
        if word in TASKS or "*" in word:
            return fnmatchcase(task.name, word)
        return word.removeprefix("family:") in ("all", _tier(task), _use(task), task.family)

    chosen = set()
    for pattern in patterns:
        named = {name for name, task in TASKS.items() if all(is_named(task, word) for word in pattern.split("+"))}
        if not named:
            raise SystemExit(f"No task matches {pattern!r}. The command `tasks` lists them.")
        chosen |= named
    return [task for name, task in TASKS.items() if name in chosen]


def markdown(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def number(value: float) -> str:
    if np.isinf(value):
        return "failed"
    return (f"{value:,.0f}" if abs(value) >= 1000 else f"{value + 0:.4g}").replace("-", "−")


def _name(task: Task) -> str:
    return f"*{task.name}*" if task.is_held_out else task.name


def _remarks(result: Result) -> Iterator[str]:
    task = TASKS[result.row.task]
    if result.row.to_target:
        steps = np.median(result.steps_to_target())
        yield f"reaches {number(task.target)} in {number(steps)} steps" if np.isfinite(steps) else "never reaches it"
    elif task.target is not None:
        yield f"{(result.values() >= task.target).sum()} reach {number(task.target)}"
    if task.solver or task.rules:
        reference = anchors()[task.name]["reference"]
        if np.isfinite(gap := (reference - np.median(result.values())) / abs(reference)):
            yield f"gap {round(gap, 4) + 0:.2%}".replace("-", "−")
    if task.lesson and task.per == "step":
        ratio = np.median(result.values()) / anchors()[task.name]["baseline"]
        yield f"costs {ratio:.0%} of what its teacher does"
    if (worst := result.each("worst_window").max()) > 0:
        yield f"worst window {worst:.0%}"
    if task.family == "glucose":
        yield f"{result.each('terminations').sum()} deaths in the test"
        if task.lesson:
            yield f"{result.each('terminations_while_learning').sum()} while learning"
    if n_warned := sum("warnings" in run for run in result.runs.values()):
        yield f"{n_warned} warned"
    for verdict, count in Counter(run["verdict"] for run in result.runs.values() if "verdict" in run).items():
        yield f"{count} `{verdict}`"


def _budget(result: Result) -> str:
    return f"{result.row.budget:,}" + (" s" if result.row.learner == "search" else "")


def rows_table(results: list[Result]) -> str:
    has_labels = len({result.label for result in results}) > 1

    def cells(result: Result) -> list[object]:
        task, values, scores = TASKS[result.row.task], result.values(), result.scores()
        levels = map(number, (anchors()[task.name]["reference"], np.median(values), values.min()))
        summary = f"{np.median(scores):.2f}", f"{(scores < BAD).mean():.0%}", f"{np.median(result.each('seconds')):.3g}"
        learner = f"{result.row.variant} ({result.label})" if has_labels else result.row.variant
        return [_name(task), learner, _budget(result), len(values), *levels, *summary, "; ".join(_remarks(result))]

    headings = (
        "Task",
        "Learner",
        "Budget",
        "Seeds",
        "Reference",
        "Median",
        "Worst",
        "Score",
        "Bad",
        "Seconds",
        "Remarks",
    )
    return markdown(headings, map(cells, in_order(results)))


def _by_group(results: Iterable[Result]) -> dict[tuple[str, str], list[Result]]:
    """By variant and group. A learner's rows at another budget than its own form a variant of their own."""
    grouped = defaultdict(list)
    for result in results:
        task, row = TASKS[result.row.task], result.row
        variant = row.variant if row.budget == task.budget(row.learner) else f"{row.variant}, at another budget"
        if not row.to_target:
            for group in _tier(task), f"{_tier(task)}, {_use(task)}":
                grouped[variant, group].append(result)
    return {  # A part that is its whole tier says nothing more.
        (variant, group): members
        for (variant, group), members in sorted(grouped.items())
        if "," not in group or members != grouped[variant, group.partition(",")[0]]
    }


def groups_table(results: list[Result]) -> str:
    lines = []
    for label in dict.fromkeys(result.label for result in results):
        for (variant, group), members in _by_group(one for one in results if one.label == label).items():
            scores = [result.scores() for result in members]
            low, high = statistics.interval(statistics.bootstrap(scores))
            mean = f"{statistics.interquartile_mean(scores):.3f} ({low:.3f} to {high:.3f})"
            bad = np.mean([(row < BAD).mean() for row in scores])
            lines.append([f"{variant} ({label})", group, len(members), mean, f"{bad:.0%}"])
    return markdown(["Learner", "Group", "Tasks", "Interquartile mean (95% interval)", "Bad runs"], lines)


def origins_table(results: list[Result]) -> str:
    counts = Counter((result.label, result.commit, result.machine) for result in results)
    return markdown(["Label", "Commit", "Machine", "Rows"], [[*origin, count] for origin, count in counts.items()])


def tasks_table(tasks: list[Task]) -> str:
    def cells(task: Task) -> list[object]:
        budgets = (f"{budget:,}" for budget in (task.steps, task.replay_steps, task.seconds))
        levels = (number(anchors()[task.name][level]) for level in ("floor", "reference"))
        return [_name(task), task.family, _tier(task), task.per, *budgets, *levels]

    headings = "Task", "Family", "Tier", "Per", "Steps", "With replay", "Seconds of search", "Floor", "Reference"
    return markdown(headings, map(cells, tasks))


def comparison(pairs: list[tuple[Result, Result]]) -> tuple[str, int]:
    """The report on the rows that two labels share, and the number of them that got worse beyond noise."""
    tests = [statistics.difference(old, new) for old, new in pairs]
    adjusted, verdicts, lines = statistics.holm([p_value for p_value, _ in tests]), Counter(), []
    for (old, new), (_, is_better), p_value in zip(pairs, tests, adjusted, strict=True):
        shared = old.runs.keys() & new.runs.keys()
        if p_value < 0.05:
            verdict = "better" if is_better else "WORSE"
        elif shared and all(old.runs[seed]["value"] == new.runs[seed]["value"] for seed in shared):
            verdict = "identical"
        else:
            verdict = "within noise" if min(len(old.runs), len(new.runs)) >= 10 else "too few seeds to tell"
        verdicts[verdict] += 1
        if verdict != "identical":
            medians = (
                number(np.median(one.steps_to_target() if one.row.to_target else one.values())) for one in (old, new)
            )
            bad = (f"{(one.scores() < BAD).mean():.0%}" for one in (old, new))
            row = _name(TASKS[old.row.task]), old.row.variant, _budget(old)
            lines.append([*row, " → ".join(medians), " → ".join(bad), f"{p_value:.2g}", verdict])
    report = markdown(["Task", "Learner", "Budget", "Median", "Bad", "p", "Verdict"], lines) + "\n" if lines else ""
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    return f"{report}{_changes_of_groups(pairs)}\nRows: {counts}.", verdicts["WORSE"]


def _changes_of_groups(pairs: list[tuple[Result, Result]]) -> str:
    olds, news = (_by_group(side) for side in zip(*pairs, strict=True))
    lines = []
    for key in olds:
        before, after = ([result.scores() for result in side[key]] for side in (olds, news))
        low, high = statistics.interval(statistics.bootstrap(after, seed=1) - statistics.bootstrap(before))
        means = " → ".join(f"{statistics.interquartile_mean(scores):.3f}" for scores in (before, after))
        lines.append([*key, means, f"{low:+.3f} to {high:+.3f}"])
    return markdown(["Learner", "Group", "Interquartile mean", "Its change (95% interval)"], lines)


def latest(results: list[Result]) -> list[Result]:
    """Of each row, the result that was published last."""
    return list({result.row: result for result in results}.values())


def filled(page: str, results: list[Result]) -> str:
    """
    The page, with a fresh table after each ``<!-- scoreboard: TABLE LEARNERS PATTERN... -->``, up to ``<!-- end -->``.
    The table is ``rows``, ``groups`` or ``origins``, and the learners are separated by commas.
    """

    def table(match: re.Match) -> str:
        kind, learners, *patterns = match[2].split()
        names = {task.name for task in select(patterns)}
        chosen = [one for one in latest(results) if one.row.task in names and one.row.learner in learners.split(",")]
        write = {"rows": rows_table, "groups": groups_table, "origins": origins_table}[kind]
        return match[1] + (write(chosen) if chosen else "No run is recorded yet.\n") + match[3]

    return MARKED.sub(table, page)
