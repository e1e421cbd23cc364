"""What each departure from Algorithm 1 buys on Pendulum: the defaults with one of them undone at a time."""

import argparse
from pathlib import Path

from torch import nn

from sb3_tdac import compare, presets

# SGD's rates are in other units than a normalised step's, so it gets a small grid.
SGD = {
    f"sgd-{rate:g}": {"step_rule": "sgd", "learning_rate": rate, "critic_learning_rate": rate} for rate in (3e-4, 3e-3)
}
VARIANTS = {
    "defaults": {},
    "constant-rates": {"learning_rate": 1e-4, "critic_learning_rate": 5e-4, "average_reward_learning_rate": 1e-3},
    "no-traces": {"trace_decay": 0.0},
    "no-entropy": {"ent_coef": 0.0},
    "eta-from-reward": {"average_reward_from": "reward"},
    "fixed-spread": {"policy_kwargs": {"learn_std": False, "log_std_init": 0.0}},
    "no-layer-norm": {"policy_kwargs": {"layer_norm": False}},
    "tanh": {"policy_kwargs": {"activation_fn": nn.Tanh}},
    "raw-observations": {"normalize_observations": False},
    "raw-rewards": {"normalize_rewards": False},
    **SGD,
    "algorithm-1": presets.stac_algorithm_1(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/ablation"))
    settings = {name: {"algo": "stac", **changes} for name, changes in VARIANTS.items()}
    compare("tdac/Pendulum-v0", settings=settings, target=-250, evaluations=1, **vars(parser.parse_args()))


if __name__ == "__main__":
    main()
