"""
Callbacks that log what the theorems bound, and the reward per step. None of them changes the run.

Each fires at the start and the end of every ``learn``, and every ``eval_freq`` steps of the vector environment
(updates, in ``learn_from``), or at the steps in a list. Each keeps ``history``, a dict from key to list, which also
has ``"timesteps"``.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import sync_envs_normalization, unwrap_vec_normalize

from sb3_tdac.core.endings import Idling
from sb3_tdac.core.errors import check_count, check_range
from sb3_tdac.core.goal import STEP, Goal
from sb3_tdac.diagnostics.actor_critic import objective_of, reward_scale
from sb3_tdac.diagnostics.own_rule import OwnRule
from sb3_tdac.diagnostics.probe import Probe
from sb3_tdac.diagnostics.update_variance import update_variance
from sb3_tdac.kernels.futures import TERMINATIONS
from sb3_tdac.sb3.compiled_loop import loop_obstacle
from sb3_tdac.sb3.configuration import wrap_env
from sb3_tdac.sb3.periodic import PeriodicCallback
from sb3_tdac.sb3.scoring import score
from sb3_tdac.simulation.players import as_player
from sb3_tdac.simulation.schedule import find_shape
from sb3_tdac.simulation.scores import Score
from sb3_tdac.simulation.vectors import Tally
from sb3_tdac.simulation.world import World
from sb3_tdac.stac import STAC
from sb3_tdac.tdc.engine import AuxVector

__all__ = ["AverageRewardEvalCallback", "GradientNormCallback", "TrackingErrorCallback", "UpdateVarianceCallback"]

_EVALUATION_SEED = 2**31  # far from the seeds of training
_COMPILED_STEPS, _PYTHON_STEPS = 100_000, 2000  # in an evaluation, which then takes about as long either way


class _Diagnostic(PeriodicCallback):
    def __init__(
        self,
        eval_freq: int | Iterable[int] = 1000,
        *,
        eval_env: GymEnv | str | None = None,
        n_steps: int = 4000,
        ridge: float | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(eval_freq, verbose)
        self.eval_env, self.n_steps = eval_env, check_count("n_steps", n_steps)
        self.ridge = None if ridge is None else check_range("ridge", ridge)

    def _on_training_start(self) -> None:
        self._probe = Probe(self.model, self.eval_env, self.n_steps, self.ridge)
        _check_separate(self._probe.env, self.model.env)
        super()._on_training_start()

    @torch.enable_grad()
    def _measure(self) -> dict[str, float]:
        return {f"{self._probe.prefix}/{key}": value for key, value in self._read(self._probe(), self.model).items()}

    def _read(self, found: Any, model: Any) -> dict[str, float]:
        raise NotImplementedError


class GradientNormCallback(_Diagnostic):
    """
    Logs ``objective`` and ``grad_norm_sq``, for STAC, PPO, A2C, MaskablePPO and the TDC family.

    :param eval_freq: Steps between measurements, or a list of steps.
    :param eval_env: With it the keys are ``estimated/...``; without, ``exact/...``, which needs a finite MDP.
    :param n_steps: Transitions in each estimate.
    :param ridge: Added to the diagonal of TDC's ``A``; 0 takes the pseudo-inverse. By default 0 for linear and spiral
        networks, else 0.001.
    """

    def _read(self, found: Any, model: Any) -> dict[str, float]:
        return {"objective": found.objective, "grad_norm_sq": found.grad_norm_sq}


class TrackingErrorCallback(_Diagnostic):
    """
    Logs how far the faster weights lag behind what they aim at, as ``tracking_error_sq``; a rule with no auxiliary
    weights has none. It also logs ``exact/value_error_sq``, for TDC and GTD2 ``exact/tracking_error_mu_sq``, and for
    STAC ``average_reward_error_sq``. The arguments are those of :class:`GradientNormCallback`.
    """

    def _read(self, found: Any, model: Any) -> dict[str, float]:
        logged = {"value_error_sq": found.value_error_sq} if self.eval_env is None else {}
        if isinstance(model, STAC):
            logged["average_reward_error_sq"] = found.average_reward_error_sq
        if not self._probe.evaluates:
            logged["tracking_error_sq"] = found.tracking_error_sq
        elif self._probe.has_aux and isinstance(aux := self._probe.snapshot().aux, AuxVector):
            logged["tracking_error_sq"] = found.tracking_error_sq(aux.omega.detach())
            if self.eval_env is None:
                logged["tracking_error_mu_sq"] = found.tracking_error_mu_sq(aux.omega.detach())
        elif self._probe.has_aux:
            logged["tracking_error_sq"] = found.aux_error_sq(aux)
        return logged


class UpdateVarianceCallback(_Diagnostic):
    """Logs ``exact/update_variance``, for STAC and for any evaluation rule, on a finite MDP."""

    def __init__(self, eval_freq: int | Iterable[int] = 1000, *, ridge: float | None = None, verbose: int = 0) -> None:
        """:param ridge: Accepted like the other callbacks' so that one setting serves all; no update has a ridge."""
        super().__init__(eval_freq, ridge=ridge, verbose=verbose)

    def _read(self, found: Any, model: Any) -> dict[str, float]:
        if isinstance(model, STAC):
            return {"update_variance": found.update_variance()}
        if not self._probe.evaluates:
            raise ValueError(
                f"The update of {type(model).__name__} is not known here, so its variance cannot be computed. "
                "Use this callback with STAC or the TDC family."
            )
        snapshot = self._probe.snapshot()
        if snapshot.rule_name is None:
            return {"update_variance": OwnRule(snapshot).update_variance(found)}
        return {"update_variance": update_variance(found, snapshot.rule_name, snapshot.aux)}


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
        _check_separate(self.eval_env, model.env)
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


def _check_separate(eval_env: Any, env: Any) -> None:
    def members(vector: Any) -> set[int]:
        return {id(vector.unwrapped), *(id(one.unwrapped) for one in getattr(vector.unwrapped, "envs", ()))}

    if eval_env is not None and env is not None and members(eval_env) & members(env):
        raise ValueError(
            "eval_env is the training environment, so evaluating would disturb the run. Make a second one."
        )
