"""Scoring checkpoints during ``learn``."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import sync_envs_normalization, unwrap_vec_normalize

from sb3_tdac.core.endings import Idling
from sb3_tdac.core.errors import check_count
from sb3_tdac.core.goal import STEP, Goal
from sb3_tdac.diagnostics.actor_critic import objective_of, reward_scale
from sb3_tdac.evaluation.players import as_player
from sb3_tdac.evaluation.schedule import find_shape
from sb3_tdac.evaluation.scores import Score
from sb3_tdac.evaluation.vectors import Tally
from sb3_tdac.evaluation.world import World
from sb3_tdac.kernels.futures import TERMINATIONS
from sb3_tdac.sb3.compiled_loop import loop_obstacle
from sb3_tdac.sb3.configuration import wrap_env
from sb3_tdac.sb3.periodic import PeriodicCallback, check_separate
from sb3_tdac.sb3.scoring import score
from sb3_tdac.stac import STAC

_EVALUATION_SEED = 2**31  # far from the seeds of training
_COMPILED_STEPS, _PYTHON_STEPS = 100_000, 2000  # in an evaluation, which then takes about as long either way


class AverageRewardEvalCallback(PeriodicCallback):
    """
    Logs ``eval/reward_per_step`` for any SB3 model, with STAC's own idle steps, held actions and masks. Every
    evaluation is on the same random futures, so that checkpoints differ by their policies alone.

    It also logs the reward per ``per``, such as ``eval/reward_per_hours``, and as ``eval/<name>`` the mean of each
    number that ``limits`` or a ``CompiledEnv`` names.

    :param eval_env: A second copy of the environment, with the same wrappers. It may be one that never ends.
    :param eval_freq: Steps between evaluations, or a list of steps.
    :param n_steps: Transitions in each, or a few more to finish an episode. By default 100,000 if the model and the
        environment can run in the compiled loop, and otherwise 2,000.
    :param best_model_save_path: A folder for ``best_model.zip``.
    :param deterministic: Passed to ``predict``.
    :param per: What the best model's reward is counted per, as in STAC; by default the model's own.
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
        self.eval_env = wrap_env(eval_env, monitor=False)
        self.n_steps, self.deterministic = None if n_steps is None else check_count("n_steps", n_steps), deterministic
        self.best_model_save_path, self.best_mean_reward = best_model_save_path, -float("inf")
        Goal.checked(STEP if per is None else per, limits)
        self.per, self.limits, self._best_standing = per, limits, (-float("inf"), False)

    def _measure(self) -> dict[str, float]:
        model = self.model
        check_separate(self.eval_env, model.env)
        goal, idling = self._goal(), self._idling()
        per_step, found = self._score_compiled(goal, idling) or self._score_in_python(goal, idling)
        value, standing = per_step if goal.per == STEP else found.reward.value, found.standing()
        if (*standing, value) > (*self._best_standing, self.best_mean_reward):
            self._best_standing, self.best_mean_reward = standing, value
            self._save()
        if self.verbose:
            print(f"Reward per {goal.per} after {model.num_timesteps} steps: {value:.4g}")
        numbers = {f"eval/{name}": mean for name, mean in found.numbers(keep_unknown=True).items()}
        return {**numbers, "eval/reward_per_step": per_step, f"eval/reward_per_{goal.per}": value}

    def _goal(self) -> Goal:
        """The model's limits are per its own unit, so they hold only under that."""
        own = Goal.checked(self.model.per, self.model.limits) if isinstance(self.model, STAC) else Goal()
        per = own.per if self.per is None else self.per
        return Goal.checked(per, own.limits if self.limits is None and per == own.per else self.limits)

    def _idling(self) -> Idling:
        if self.model.get_vec_normalize_env() is not None:
            try:
                sync_envs_normalization(self.training_env, self.eval_env)
            except (AttributeError, AssertionError) as error:
                raise ValueError("The model trains under VecNormalize. Give eval_env the same wrappers.") from error
        idling, own = objective_of(self.model).idling, unwrap_vec_normalize(self.eval_env)
        if own is not None and own.norm_reward:  # An ending is judged by its reward as eval_env returns it.
            scale = reward_scale(self.model)
            idling = idling._replace(low=idling.low / scale, high=idling.high / scale)
        return idling

    def _score_compiled(self, goal: Goal, idling: Idling) -> tuple[float, Score] | None:
        """``None`` if the compiled loop cannot run them, or if there are idle steps to count."""
        if not (self.deterministic and isinstance(self.model, STAC)) or loop_obstacle(self.eval_env, goal.names):
            return None
        first, *others = self.eval_env.envs  # type: ignore[attr-defined]
        if others or (player := as_player(self.model, world := World(first, goal))).chooser is None:
            return None
        n_steps = self.n_steps or _COMPILED_STEPS
        futures = find_shape(world, [player], n_steps).first_steps(_EVALUATION_SEED, n_steps)
        found = Score(world.run(player, futures), world.names, goal)
        if idling.delay and found.count(TERMINATIONS):
            return None
        return found._replace(goal=Goal()).reward.value, found

    def _score_in_python(self, goal: Goal, idling: Idling) -> tuple[float, Score]:
        tally, n_steps = Tally(goal), self.n_steps or _PYTHON_STEPS
        with torch.random.fork_rng(devices=[], enabled=not self.deterministic):  # PPO samples from the global one.
            result = score(self.model, self.eval_env, n_steps, self.deterministic, idling, _EVALUATION_SEED, tally)
        return result.mean, tally.score()

    def _save(self) -> None:
        if self.best_model_save_path is not None:
            Path(self.best_model_save_path).mkdir(parents=True, exist_ok=True)
            self.model.save(Path(self.best_model_save_path, "best_model.zip"))
            if (normalizer := self.model.get_vec_normalize_env()) is not None:
                normalizer.save(str(Path(self.best_model_save_path, "vecnormalize.pkl")))
