"""
RL Zoo with STAC and TDAC: ``python -m sb3_tdac.zoo train --algo stac --env Pendulum-v1``, or ``enjoy`` for ``train``.

Importing RL Zoo patches Gymnasium for the whole process, so no other module may import this one.
"""

import argparse
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit
from sb3_contrib.common.maskable import evaluation as masked_evaluation
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common import callbacks, evaluation

from sb3_tdac import STAC, TDAC
from sb3_tdac.comparison.task import LONGEST_EPISODE
from sb3_tdac.sb3.boundary import takes_masks
from sb3_tdac.stac.tuning import FIRST_RATES, AutomaticRate

LEARNERS: dict[str, Any] = {"stac": STAC, "tdac": TDAC}
# The zoo reads this. Both normalise for themselves, and VecNormalize's drifting reward scale would only hurt.
hyperparams = {"default": {"policy": "MlpPolicy", "n_timesteps": 100_000, "normalize": False}}


# The tuner looks for each automatic rate's first value within this factor of the default.
_RATE_RANGE = 10


def _sample(trial: Any, *_: Any) -> dict[str, Any]:
    for name, rate in FIRST_RATES.items():
        trial.suggest_float(f"first_{name}", rate / _RATE_RANGE, rate * _RATE_RANGE, log=True)
    trial.suggest_float("trace_decay", 0.5, 0.98)
    trial.suggest_float("ent_coef", 0.005, 0.3, log=True)
    settings = _as_settings(trial.params)
    for name in FIRST_RATES:  # The zoo prints these for the best trial.
        trial.set_user_attr(name, settings[name])
    return settings | _automatic_rates(settings)


def _sample_tdac(trial: Any, *_: Any) -> dict[str, Any]:
    trial.suggest_categorical("gamma", [0.9, 0.97, 0.99, 0.997])
    trial.suggest_int("n_steps", 1, 5)
    trial.suggest_float("tau", 0.005, 0.3, log=True)
    return trial.params


def _as_settings(sampled: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters, as a zoo file has them."""
    others = {name: value for name, value in sampled.items() if not name.startswith("first_")}
    return others | {name: f"auto_{sampled[f'first_{name}']:.3g}" for name in FIRST_RATES}


def _automatic_rates(settings: dict[str, Any]) -> dict[str, Any]:
    """The rates that read ``auto``, or like ``auto_3e-4`` for an automatic rate that starts there."""
    texts = {name: text for name in FIRST_RATES if (text := str(settings.get(name))).startswith("auto")}
    return {name: text if text == "auto" else AutomaticRate(text.removeprefix("auto_")) for name, text in texts.items()}


def _manager(base: Any) -> type:
    class Manager(base):
        def _preprocess_schedules(self, settings: dict[str, Any]) -> dict[str, Any]:
            """The zoo takes any text for a linear schedule."""
            ours = _automatic_rates(settings) if self.algo in LEARNERS else {}
            return super()._preprocess_schedules({k: v for k, v in settings.items() if k not in ours}) | ours

        def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> Any:
            """The zoo's evaluations wait for an episode's end, which a task with no time limit may never reach."""
            limit = self.eval_env_kwargs.get("max_episode_steps", gym.spec(self.env_name.gym_id).max_episode_steps)
            if eval_env and limit in (None, -1):
                print(f"The task has no time limit, so evaluations end their episodes at {LONGEST_EPISODE:,} steps.")
                self.eval_env_kwargs: dict[str, Any] = self.eval_env_kwargs | {"max_episode_steps": LONGEST_EPISODE}
            return super().create_envs(n_envs, eval_env, no_log)

    return Manager


def _evaluate(model: Any, env: Any, **options: Any) -> Any:
    """SB3's ``evaluate_policy``, by which the zoo picks the best model and the best trial, passes no masks."""
    masked = takes_masks(model) and is_masking_supported(env)
    return (masked_evaluation if masked else evaluation).evaluate_policy(model, env, **options)


def _enjoy(enjoy: Any) -> None:
    """The zoo's loop passes no masks either, so they are read from the environment that it has just made."""
    create, made = enjoy.create_test_env, SimpleNamespace()

    def create_and_keep(*args: Any, **kwargs: Any) -> Any:
        made.env = create(*args, **kwargs)
        return made.env

    def load(learner: Any, *args: Any, **kwargs: Any) -> Any:
        model = learner.load(*args, **kwargs)
        if not is_masking_supported(made.env):
            return model
        return SimpleNamespace(predict=lambda *a, **k: model.predict(*a, action_masks=get_action_masks(made.env), **k))

    enjoy.create_test_env = create_and_keep
    enjoy.ALGOS = enjoy.ALGOS | {name: SimpleNamespace(load=partial(load, one)) for name, one in LEARNERS.items()}
    enjoy.enjoy()


def main() -> None:
    commands = ("train", "enjoy")
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit("usage: python -m sb3_tdac.zoo {train,enjoy} --algo {stac,tdac} --env ID [RL Zoo's options]")
    try:
        import rl_zoo3
        from rl_zoo3 import enjoy, hyperparams_opt, train
    except ImportError as error:
        sys.exit(f"RL Zoo cannot be imported ({error}). Install sb3-tdac's extra 'zoo'.")
    rl_zoo3.ALGOS.update(LEARNERS)
    hyperparams_opt.HYPERPARAMS_SAMPLER.update(stac=_sample, tdac=_sample_tdac)  # type: ignore[arg-type]
    hyperparams_opt.HYPERPARAMS_CONVERTER.update(stac=_as_settings, tdac=dict)  # type: ignore[arg-type]
    train.ExperimentManager = _manager(train.ExperimentManager)  # type: ignore[misc,assignment]
    callbacks.evaluate_policy = _evaluate  # type: ignore[assignment]
    command = sys.argv.pop(1)
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--algo")
    if command == "train" and parser.parse_known_args()[0].algo in LEARNERS:
        sys.argv[1:1] = ["--conf-file", "sb3_tdac.zoo"]  # The user's own comes later, and wins.
        # The zoo's subclass ends the same episodes, but would rule out the compiled loop.
        gym.wrappers.TimeLimit = TimeLimit  # type: ignore[misc]
    train.train() if command == "train" else _enjoy(enjoy)


if __name__ == "__main__":
    main()
