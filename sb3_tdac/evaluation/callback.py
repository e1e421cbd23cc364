"""Scoring checkpoints during ``learn``."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import sync_envs_normalization

from sb3_tdac.core.errors import check_count
from sb3_tdac.core.goal import EPISODE, STEP, Idling
from sb3_tdac.evaluation.comparing import LONG_EPISODE, N_LONG_RUNS, find_horizon
from sb3_tdac.evaluation.runners import Budget, Runner, runner_for
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.simulate import goal_of
from sb3_tdac.evaluation.verdicts import AutoGoal
from sb3_tdac.kernels.scenarios import TERMINATIONS, Scenarios
from sb3_tdac.policies.players import Player
from sb3_tdac.sb3.periodic import PeriodicCallback, check_separate
from sb3_tdac.sb3.vec_env import wrap_env

_EVALUATION_SEED = 2**31  # far from the seeds of training
_COMPILED_STEPS, _PYTHON_STEPS = 100_000, 2000  # in an evaluation, which then takes about as long either way
MOST_GROWTH = 10  # of the steps in an evaluation, as a model learns to last until the time limit


class AverageRewardEvalCallback(PeriodicCallback):
    """
    Logs ``eval/reward_per_step`` for any SB3 model, with our models' idle steps, held actions and masks. Every
    evaluation is on the same scenarios, so that checkpoints differ by their policies alone.

    It also logs the reward per ``per``, such as ``eval/reward_per_hours``, and as ``eval/<name>`` the mean of each
    number that ``limits`` or a ``CompiledEnv`` names.

    :param eval_env: A second copy of the environment, with the same wrappers. It may be one that never ends.
    :param eval_freq: Steps between evaluations, or a list of steps.
    :param n_steps: About the transitions in the first. Where episodes end, that fixes their number, so later ones
        take more if the episodes grow longer. By default 100,000 in the compiled loop, and otherwise 2,000.
    :param best_model_save_path: A folder for ``best_model.zip``.
    :param deterministic: Passed to ``predict``.
    :param per: What the best model's reward is counted per, as in STAC. By default it is the model's own, or
        ``"auto"`` for another library's.
    :param limits: As in STAC; by default the model's own. A model that breaks one never replaces one that meets all.
    :ivar best_mean_reward: The best model's reward per ``per``.
    """

    def __init__(
        self,
        eval_env: GymEnv | str,
        eval_freq: int | Iterable[int] = 10_000,
        n_steps: int | None = None,
        *,
        best_model_save_path: str | os.PathLike | None = None,
        deterministic: bool = True,
        per: str | None = None,
        limits: dict[str, float] | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(eval_freq, verbose)
        self.eval_env = wrap_env(eval_env, monitor_wrapper=False)
        self.n_steps = None if n_steps is None else check_count("n_steps", n_steps)
        self.deterministic = deterministic
        self.best_model_save_path = best_model_save_path
        self.best_mean_reward = -float("inf")
        goal_of([], per, limits)
        self.per = per
        self.limits = limits
        self._scenarios: Scenarios | None = None
        self._has_terminated = False
        self._best: Score | None = None

    def _measure(self) -> dict[str, float]:
        check_separate(self.eval_env, self.model.env)
        goal = goal_of([self.model], self.per, self.limits)
        idling = self._idling()
        if goal.per == EPISODE and self._scenarios and self._scenarios.is_endless:
            self._scenarios = self._best = None
        runner = runner_for(self.eval_env, goal)
        player = runner.player(self.model, self.deterministic, holds_to_masks=False)
        with torch.random.fork_rng(devices=[], enabled=not self.deterministic):  # PPO samples from the global one.
            scenarios = self._scenarios = self._scenarios or self._plan(runner, player)
            score = runner.run(player, scenarios)
        self._has_terminated |= score.count(TERMINATIONS) > 0
        if isinstance(goal, AutoGoal) and self._has_terminated and not scenarios.is_endless:
            goal = replace(goal, per=EPISODE)
            score = score._replace(goal=goal)
        per_step = score.per_step(idling).value
        value = _rank(score, idling)[-1]
        best = self._best._replace(goal=goal) if self._best and self._best.names == score.names else None
        if best is None or _rank(score, idling) > _rank(best, idling):
            self._best = best = score
            self._save()
        self.best_mean_reward = _rank(best, idling)[-1]
        if self.verbose:
            print(f"Reward per {goal.per} after {self.model.num_timesteps} steps: {value:.4g}")
        means = score.numbers()
        numbers = {f"eval/{name}": means.get(name, math.nan) for name in score.names if name != goal.duration}
        return {**numbers, "eval/reward_per_step": per_step, f"eval/reward_per_{goal.per}": value}

    def _plan(self, runner: Runner, player: Player) -> Scenarios:
        """They are fixed by the first checkpoint, so that all meet the same."""
        n_steps = self.n_steps or (_PYTHON_STEPS if player.chooser is None else _COMPILED_STEPS)
        horizon = find_horizon(runner, {"model": player}, n_steps, Budget(), n_probed=min(n_steps, LONG_EPISODE))
        length = 1.0
        if not horizon.is_endless:
            pilot = runner.run(player, horizon.first_steps(0, n_steps // 10 + 1))
            length = pilot.episode_length
            if pilot.count(TERMINATIONS) and runner.has_time_limit:
                length = max(length, min(horizon.longest / MOST_GROWTH, n_steps / 10))
        return horizon.scenarios(_EVALUATION_SEED, n_steps, length, max(N_LONG_RUNS // 4, runner.vector.num_envs))

    def _idling(self) -> Idling:
        """The model's idle steps, in the environment's own units. It also gives ``eval_env`` the model's statistics."""
        idling = self.model.idling() if hasattr(self.model, "idling") else Idling()
        scale = 1.0
        if (wrapper := self.model.get_vec_normalize_env()) is not None:
            try:
                sync_envs_normalization(self.training_env, self.eval_env)
            except (AttributeError, AssertionError) as error:
                raise ValueError("The model trains under VecNormalize. Give eval_env the same wrappers.") from error
            if wrapper.norm_reward:
                scale = math.sqrt(wrapper.ret_rms.var + wrapper.epsilon)
        return Idling(idling.delay, scale * idling.pay)

    def _save(self) -> None:
        if self.best_model_save_path is not None:
            Path(self.best_model_save_path).mkdir(parents=True, exist_ok=True)
            self.model.save(Path(self.best_model_save_path, "best_model.zip"))
            if (normalizer := self.model.get_vec_normalize_env()) is not None:
                normalizer.save(str(Path(self.best_model_save_path, "vecnormalize.pkl")))


def _rank(score: Score, idling: Idling) -> tuple[float, bool, float]:
    """Meeting the limits comes first, then doing so surely, and last the value."""
    value = score.per_step(idling).value if score.goal.per == STEP else score.reward.value
    return -score.excess(1), not score.excess(), value
