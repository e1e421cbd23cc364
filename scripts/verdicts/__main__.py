"""How often a policy is better or worse than itself, and how often an interval holds a known gain."""

import argparse

from sb3_tdac import simulate_policies
from scripts.verdicts.kinds import KINDS

N_EPISODES = 40


def against_itself(kind, seed):
    """Whether the verdict was `better` or `worse`."""
    case = kind(seed)
    policies = {"one": case.candidate, "same": case.candidate}
    report = simulate_policies(case.make_env, policies, n_steps=N_EPISODES * case.length, seed=seed)
    return report["same"].verdict != "unclear"


def covers(kind, seed):
    case = kind(seed)
    policies = {"baseline": case.baseline, "candidate": case.candidate}
    report = simulate_policies(case.make_env, policies, n_steps=N_EPISODES * case.length, seed=seed)
    low, high = report["candidate"].gain_interval
    return low - 1e-9 <= case.gain <= high + 1e-9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    seeds = range(parser.parse_args().seeds)
    print("| Simulator or controller | Better or worse than itself | The interval holds the gain |\n|---|---|---|")
    for name, kind in KINDS.items():
        wrong = sum(against_itself(kind, seed) for seed in seeds) / len(seeds)
        held = "" if kind(0).gain is None else f"{sum(covers(kind, seed) for seed in seeds) / len(seeds):.1%}"
        print(f"| {name} | {wrong:.1%} | {held} |", flush=True)


if __name__ == "__main__":
    main()
