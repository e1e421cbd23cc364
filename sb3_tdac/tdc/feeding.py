"""How transitions reach the engine: from the Python loop, from the compiled loop, or from a log."""

from functools import partial

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_tdac.core.errors import DivergenceError
from sb3_tdac.core.record import CONTINUED, Steps
from sb3_tdac.core.schedules import rates_at
from sb3_tdac.core.spaces import Batch, map_batch
from sb3_tdac.core.step_rules import checked_step
from sb3_tdac.kernels.loop import Agent
from sb3_tdac.policies.policy import BoundPolicy
from sb3_tdac.sb3.callbacks import Callbacks
from sb3_tdac.sb3.compiled_loop import Stretch
from sb3_tdac.sb3.finite import find_mdp
from sb3_tdac.tdc.block import Recipe
from sb3_tdac.tdc.engine import Rows, Settings
from sb3_tdac.tdc.log_source import LogSource
from sb3_tdac.tdc.setup import EvaluationSetup
from sb3_tdac.tdc.sources import Due, LiveSource, as_seen, normalizer_of
from sb3_tdac.tdc.table_agent import TableAgent, table_obstacle

BLOCK_ROWS = 4096
BLOCK_NUMBERS = 2**21  # of encoded observations, which bounds a block of images


class EvaluationFeeding(EvaluationSetup):
    """
    Transitions wait, and are applied in blocks. Nobody can tell: they are applied before any setting changes, before
    the weights are read, and before each call of a callback that looks at every step.
    """

    _divergence_advice = "Lower learning_rate and aux_learning_rate, set a smaller projection_radius, or use TDRC."
    _transient = (*EvaluationSetup._transient, "_table_agent", "_flushing", "_acting", "_most_waiting")
    _source: LiveSource | LogSource | None = None
    _table_agent: TableAgent | None = None
    _log_position = (0, 0)  # the length of the last log read in sequence, and its next row
    _flushing = False

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._set_mdp(find_mdp(self.env))

    def set_random_seed(self, seed: int | None = None) -> None:
        """Restart the model's own generators; given a seed, also the global ones and the environment's, as in SB3."""
        super().set_random_seed(seed)
        if isinstance(self._source, LogSource):
            self._source.forget()

    @property
    def _block_rows(self) -> int:
        return max(min(BLOCK_ROWS, BLOCK_NUMBERS // self._network.encoder.size), 1)

    @property
    def _actor(self) -> BoundPolicy:
        estimand = self._estimand
        return estimand.behavior or estimand.target

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_source"]

    def _choose_loop(self, callbacks: Callbacks) -> None:
        super()._choose_loop(callbacks)
        is_watched = callbacks.next_due() == 0
        self._most_waiting = 1 if is_watched else self._block_rows

    def _act(self, observations: Batch, masks: np.ndarray | None) -> np.ndarray:
        wrapper = normalizer_of(self)
        raw = wrapper.get_original_obs() if wrapper else observations
        self._acting = wrapper, raw
        return self._actor.act(raw, self._streams["acting"], masks)

    def _observe(self, steps: Steps, new_obs: Batch) -> None:
        wrapper, raw = self._acting
        seen = steps.observations, steps.next_observations
        if wrapper:
            following, dones = wrapper.get_original_obs(), steps.endings != CONTINUED
            if dones.any():
                last = wrapper.unnormalize_obs(steps.next_observations)
                following = map_batch(lambda ended, now: np.where(dones, ended.T, now.T).T, last, following)
            steps = steps._replace(observations=raw, next_observations=following)
        if self._vec_normalize_env is not None:
            steps = steps._replace(rewards=self._raw_rewards(steps.rewards))
        self._add(Rows(steps, *seen))

    def _add(self, rows: Rows) -> None:
        assert isinstance(self._source, LiveSource)
        self._source.add(rows, self.num_timesteps)
        if self._source.n_waiting >= self._most_waiting:
            self._flush()

    def _agent_obstacle(self) -> str | None:
        if self.active_backend != "compiled":
            return "the model runs on the torch backend"
        return table_obstacle(self._network.encoder, self._estimand.target, self._actor)

    def _longest_stretch(self) -> int:
        return max(self._block_rows // self.n_envs, 1)

    def _agent(self) -> Agent:
        agent, shape = self._table_agent, (self._longest_stretch(), self.n_envs)
        if agent is None or (agent.policy, agent.shape) != (self._actor, shape):
            features = self._mdp_states[0] if self._mdp_states else None
            agent = TableAgent(self._actor, self._network.encoder, features, self._streams["acting"], shape)
        self._table_agent = agent
        return agent.begin(self._boundary.starts)

    def _rates_ahead(self, n_steps: int) -> np.ndarray:
        """The loop only records. Rates are read when a block is applied."""
        return np.zeros((n_steps, 0))

    def _after_stretch(self, stretch: Stretch) -> None:
        assert self._table_agent is not None and isinstance(self._source, LiveSource)
        if len(stretch.rewards):
            steps = self._table_agent.steps(stretch.rewards, stretch.endings, self._boundary.has_masks)
            self._add(Rows(steps, steps.observations, steps.next_observations))

    def _diverged(self) -> ValueError:
        """The loop stops only if the table has no action, and then the policy itself says why."""
        assert self._table_agent is not None
        observations, masks = self._table_agent.present()
        self._actor(observations, masks)
        return ValueError(
            f"At step {self.num_timesteps + self.n_envs} the observation {observations} is not exactly a state's "
            "features, so the policy table has no row for it. Give every environment the same features."
        )

    def _flush(self) -> None:
        source = self._source
        if source is None or not source.n_waiting or self._flushing:
            return
        self._flushing = True
        try:
            self._refresh()
            recipe = Recipe(self._engine.parts, self._estimand, self._streams["target"])
            if isinstance(source, LiveSource):
                self._apply(source.take(recipe))
            else:
                self._apply_log(source, recipe)
        finally:
            self._flushing = False
            source.discard()

    def _apply_log(self, source: LogSource, recipe: Recipe) -> None:
        reading = self._block_rows, self.num_timesteps, partial(as_seen, self), self._rule_name is None
        try:
            while source.n_waiting:
                self._apply(source.take(recipe, *reading))
        finally:
            self.num_timesteps -= source.n_waiting
            if source.generator is None:
                self._log_position = len(source.log), source.position

    def _apply(self, due: Due) -> None:
        progress = np.maximum(1 - due.clock / self._total_timesteps, 0)
        rates = aux_rates = rates_at("learning_rate", self.learning_rate, progress, self._n_updates)
        if self.aux_learning_rate is not None:
            aux_rates = rates_at("aux_learning_rate", self.aux_learning_rate, progress, self._n_updates)
        rule, radius = checked_step(self.step_rule, self.projection_radius)
        kappa = float(getattr(self, "aux_regularization", 0))
        settings = Settings(due.first, rates, aux_rates, rule, radius, kappa, self._n_updates)
        n_applied = self._engine.update(due.block, due.steps, settings)
        self._n_updates += n_applied
        if n_applied < len(rates):
            raise DivergenceError(
                f"{type(self).__name__} diverged at step {due.clock[n_applied] + 1}, and stopped before its weights "
                f"overflowed. {self._divergence_advice}"
            )
