"""
`evaluate_policies` on problems with known values and on real experiments: coverage, width, false verdicts, time, and
what each mechanism gains. Finished runs are kept, so the script resumes. See real_logs.py for the data to install.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import scipy

from sb3_tdac import Transitions, evaluate_policies
from scripts.decisions import real_logs
from scripts.decisions.runs import PROBLEMS, Case, runs, show, weighting

METRICS = ("discounted", "reward_per_step")
CLASSIC = [Case(name, metric, name != "regulator") for name in list(PROBLEMS)[:4] for metric in METRICS]


def rms(errors: pd.Series) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def covers(found: pd.DataFrame, what: str) -> str:
    """Over all candidates, and then the range of the single candidates' shares."""
    shares = 100 * found.groupby("policy")[f"{what}_covered"].mean()
    return f"{shares.mean():.0f}%" + f" ({shares.min():.0f} to {shares.max():.0f})" * (len(shares) > 1)


def coverage(args: argparse.Namespace) -> None:
    show("Problem", "Propensities", "Values", "Gains", "Warned", "Better", "Width", "Weighting: gains", "Its width")
    for name in args.problems:
        cases = [Case(name), Case(name, logged=False), *(c for c in CLASSIC if c[:2] == (name, "reward_per_step"))]
        if name == "doses":  # Its log has no propensities.
            del cases[0]
        simple = weighting(cases[0], args.logs) if name not in ("regulator", "garnet", "doses") else None
        for case, found in zip(cases, runs(cases, args.logs, args.out, args.workers), strict=True):
            for policy, part in found.groupby("policy") if name == "sepsis" else [(None, found)]:
                title = ", ".join(filter(None, [name, policy, "per step" * (case.gamma is None)]))
                shares = f"{part.warned.mean():.1%}", f"{(part.verdict == 'better').mean():.0%}"
                cells = [covers(part, "value"), covers(part, "gain"), *shares, f"{part.gain_width.median():.3g}"]
                if simple is not None and case is cases[0]:
                    own = simple[simple.policy.isin(part.policy)]
                    cells += [covers(own, "gain"), f"{own.gain_width.median():.3g}"]
                show(title, "logged" if case.logged else "fitted", *cells)


def verdicts(args: argparse.Namespace) -> None:
    (found,) = runs([Case("useless offers")], args.logs, args.out, args.workers)
    print(f"Some candidate is called better or worse in {found[found.verdict != 'unclear'].seed.nunique()} logs.")


def scaling(args: argparse.Namespace) -> None:
    """Logs of ten times the size, by the ratios of means over two logs of each size."""
    show("Problem", "Width", "Time")
    sized = ([case._replace(times=times) for case in CLASSIC[::2]] for times in (1, 10))
    for case, small, large in zip(CLASSIC[::2], *(runs(own, 2, args.out, args.workers) for own in sized), strict=True):
        show(case.name, *(f"{large[key].mean() / small[key].mean():.2f}" for key in ("gain_width", "seconds")))
    found = runs([Case("six offers")], 1, args.out, args.workers)[0].iloc[0]
    print(f"Six candidates on {found.rows:,} transitions take {found.seconds:.1f} s.")


def trial(read, n_seeds: int = 10) -> None:
    """Beside the difference of means, with Welch's interval, or one that allows for the clusters."""
    table, columns, action, reward, cluster = read()
    log = Transitions.from_dataframe(table, columns, action, reward, terminated=True, cluster=cluster)
    policies = {"all": lambda rows: 1, "none": lambda rows: 0}
    found = [evaluate_policies(log, policies, baseline="none", seed=seed)["all"] for seed in range(n_seeds)]
    treated, untreated = (table[reward][table[action] == arm].astype(float) for arm in (1, 0))
    reach = np.ptp(scipy.stats.ttest_ind(treated, untreated, equal_var=False).confidence_interval()) / 2
    if cluster:
        pulls = pd.concat([(treated - treated.mean()) / len(treated), (untreated.mean() - untreated) / len(untreated)])
        sums = pulls.groupby(table[cluster]).sum()
        reach = scipy.stats.t.ppf(0.975, len(sums) - 1) * sums.std() * len(sums) ** 0.5
    gains, widths = [one.gain for one in found], [np.ptp(one.gain_interval) / 2 / reach for one in found]
    cells = f"{min(gains):.4g} to {max(gains):.4g}", f"{min(widths):.2f} to {max(widths):.2f}"
    plain = f"{treated.mean() - untreated.mean():.4g} ± {reach:.4g}"
    show(read.__name__, len(table), plain, *cells, sum(bool(one.warnings) for one in found))


def bandit(campaign: str) -> None:
    """The random policy's click rate from the Thompson log, beside weighting and its own log's."""
    (table, columns), own = real_logs.open_bandit("bts", campaign), real_logs.open_bandit("random", campaign)[0].click
    roles = {"terminated": True, "propensity": "propensity_score", "action_type": "label"}
    items = range(table.item_id.max() + 1)
    log = Transitions.from_dataframe(table, columns, "item_id", "click", **roles)
    found = evaluate_policies(log, {"random": lambda rows: dict.fromkeys(items, 1 / len(items))})["random"]
    weighted = table.click / len(items) / table.propensity_score
    plain = (f"{x.mean() - 1.96 * x.sem():.4f} to {x.mean() + 1.96 * x.sem():.4f}" for x in (own, weighted))
    ours = "{:.4f} to {:.4f}".format(*found.interval), f"{np.ptp(found.interval) / (3.92 * weighted.sem()):.2f}"
    show(campaign, *plain, *ours, [warning.kind for warning in found.warnings])


def real(_: argparse.Namespace) -> None:
    show("Experiment", "Rows", "Difference of means", "Our gains, over 10 seeds", "Our width over its", "Warned")
    for read in (real_logs.nsw, real_logs.hiv_results, real_logs.legislators):
        trial(read)
    show("Campaign", "The policy's own log", "Weighting", "Ours", "Our width over weighting's", "Warnings")
    for campaign in ("men", "women", "all"):
        bandit(campaign)


def ablation(args: argparse.Namespace) -> None:
    from scripts.decisions.switches import SWITCHES

    show("Without", "Problem", "Error", "Width", "Covered", "Warned")
    cases = [case._replace(without=name) for title, (case, _) in SWITCHES.items() for name in ("", title)]
    found = runs(cases, args.ablated, args.out, args.workers)
    for (title, (case, _)), on, off in zip(SWITCHES.items(), found[::2], found[1::2], strict=True):
        what = "value" if case.name == "balance" else "gain"
        ratios = (
            rms(off[f"{what}_error"]) / rms(on[f"{what}_error"]),
            off[f"{what}_width"].mean() / on[f"{what}_width"].mean(),
        )
        shares = (f"{on[key].mean():.0%} → {off[key].mean():.0%}" for key in (f"{what}_covered", "warned"))
        show(title, case.name + ", fitted" * (not case.logged), *(f"{ratio:.2f}" for ratio in ratios), *shares)


def main() -> None:
    parts = {part.__name__: part for part in (coverage, verdicts, scaling, real, ablation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--problems", nargs="+", default=list(PROBLEMS)[:8], choices=list(PROBLEMS)[:8])
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--ablated", type=int, default=10, help="logs for each mechanism")
    parser.add_argument("--workers", type=int, help="processes (default: one for each core)")
    parser.add_argument("--out", type=Path, default=Path("results/decisions"))
    args = parser.parse_args()
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
