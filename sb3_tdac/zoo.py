"""
RL Zoo with STAC added: ``python -m sb3_tdac.zoo train --algo stac --env Pendulum-v1``, or ``enjoy`` for ``train``.

Importing RL Zoo patches Gymnasium for the whole process, so no other module may import this one.
"""

import argparse
import sys
from typing import Any

from sb3_tdac import STAC

# The zoo reads this. STAC normalises for itself, and VecNormalize's drifting reward scale would only hurt it.
hyperparams = {"default": {"policy": "MlpPolicy", "n_timesteps": 100_000, "normalize": False}}


def _sample(trial: Any, *_: Any) -> dict[str, Any]:
    return {
        "learning_rate": trial.suggest_float("learning_rate", 3e-6, 3e-4, log=True),
        "critic_learning_rate": trial.suggest_float("critic_learning_rate", 3e-5, 3e-3, log=True),
        "average_reward_learning_rate": trial.suggest_float("average_reward_learning_rate", 1e-4, 5e-3, log=True),
        "trace_decay": trial.suggest_float("trace_decay", 0.5, 0.98),
        "ent_coef": trial.suggest_float("ent_coef", 0.005, 0.3, log=True),
    }


def main() -> None:
    commands = ("train", "enjoy")
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit("usage: python -m sb3_tdac.zoo {train,enjoy} --algo stac --env ID [RL Zoo's options]")
    try:
        import rl_zoo3
        from rl_zoo3 import enjoy, hyperparams_opt, train
    except ImportError as error:
        sys.exit(f"RL Zoo cannot be imported ({error}). Install sb3-tdac's extra 'zoo'.")
    rl_zoo3.ALGOS["stac"] = STAC
    hyperparams_opt.HYPERPARAMS_SAMPLER["stac"], hyperparams_opt.HYPERPARAMS_CONVERTER["stac"] = _sample, dict  # type: ignore[assignment]
    command = sys.argv.pop(1)
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--algo")
    if command == "train" and parser.parse_known_args()[0].algo == "stac":
        sys.argv[1:1] = ["--conf-file", "sb3_tdac.zoo"]  # The user's own comes later, and wins.
    train.train() if command == "train" else enjoy.enjoy()


if __name__ == "__main__":
    main()
