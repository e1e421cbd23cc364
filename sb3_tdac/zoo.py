"""
RL Zoo with STAC added: ``python -m sb3_tdac.zoo train --algo stac --env Pendulum-v1``, or ``enjoy`` for ``train``.

Importing RL Zoo patches Gymnasium for the whole process, so no other module may import this one.
"""

import argparse
import sys
from types import SimpleNamespace
from typing import Any

from sb3_contrib.common.maskable import evaluation as masked_evaluation
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common import callbacks, evaluation

from sb3_tdac import STAC
from sb3_tdac.sb3.scoring import takes_masks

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


def _evaluate(model: Any, env: Any, **options: Any) -> Any:
    """SB3's ``evaluate_policy``, by which the zoo picks the best model and the best trial, passes no masks."""
    masked = takes_masks(model) and is_masking_supported(env)
    return (masked_evaluation if masked else evaluation).evaluate_policy(model, env, **options)


def _enjoy(enjoy: Any) -> None:
    """The zoo's loop passes no masks either, so STAC reads them from the environment that the zoo has just made."""
    create, made = enjoy.create_test_env, SimpleNamespace()

    def create_and_keep(*args: Any, **kwargs: Any) -> Any:
        made.env = create(*args, **kwargs)
        return made.env

    def load(*args: Any, **kwargs: Any) -> Any:
        model: Any = STAC.load(*args, **kwargs)
        if not is_masking_supported(made.env):
            return model
        return SimpleNamespace(predict=lambda *a, **k: model.predict(*a, action_masks=get_action_masks(made.env), **k))

    enjoy.create_test_env, enjoy.ALGOS = create_and_keep, enjoy.ALGOS | {"stac": SimpleNamespace(load=load)}
    enjoy.enjoy()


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
    callbacks.evaluate_policy = _evaluate  # type: ignore[assignment]
    command = sys.argv.pop(1)
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--algo")
    if command == "train" and parser.parse_known_args()[0].algo == "stac":
        sys.argv[1:1] = ["--conf-file", "sb3_tdac.zoo"]  # The user's own comes later, and wins.
    train.train() if command == "train" else _enjoy(enjoy)


if __name__ == "__main__":
    main()
