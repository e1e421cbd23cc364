"""From STAC's arguments to the settings that its update reads."""

import math
from typing import NamedTuple

from sb3_tdac.core.goal import EPISODE, STEP, Goal
from sb3_tdac.core.step_rules import STEP_RULES
from sb3_tdac.stac.book import Book
from sb3_tdac.stac.tuning import Tuning


class Arguments(NamedTuple):
    """STAC's own, apart from the rates and the goal."""

    gamma: float
    trace_decay: float
    ent_coef: float
    projection_radius: float | None
    step_rule: str
    average_reward_from: str
    search_flat_rewards: bool
    action_repeat: int
    reset_delay: float
    idle_reward: float | str

    def write(self, book: Book, goal: Goal, tuning: Tuning, normalised_steps: bool, eta_is_automatic: bool) -> None:
        settings, gamma = book.settings, self.gamma
        settings.gamma, settings.ent_coef = gamma, self.ent_coef
        settings.trace_decay = self.trace_decay * gamma**self.action_repeat
        settings.radius = math.inf if self.projection_radius is None else self.projection_radius
        settings.rule, settings.searches = STEP_RULES.index(self.step_rule), self.search_flat_rewards
        settings.action_repeat = self.action_repeat

        settings.per_episode, settings.has_durations = goal.per == EPISODE, goal.duration is not None
        settings.eta_from_reward = self.average_reward_from == "reward"
        settings.eta_is_automatic = eta_is_automatic
        settings.reset_delay = delay = self.reset_delay if goal.per == STEP else 0
        settings.idle_is_automatic = isinstance(self.idle_reward, str)
        settings.idle_reward = 0.0 if isinstance(self.idle_reward, str) or goal.per != STEP else self.idle_reward
        settings.idle_discount = gamma**delay
        settings.idle_duration = (1 - gamma**delay) / (1 - gamma) if gamma < 1 else delay

        settings.anchor = tuning.anchor if gamma == 1 and normalised_steps else 0
        settings.long_episode, settings.episode_memory = tuning.long_episode, tuning.episode_memory
        settings.forgetting, settings.persistence = tuning.forgetting, tuning.persistence
        settings.outlier, settings.follows_jumps = tuning.outlier, tuning.follows_jumps
        settings.long_shot_loss, settings.keeps_stake = tuning.long_shot_loss, tuning.keeps_stake
        settings.long_shot_log_odds = math.log(tuning.long_shot / book.actions.shape[1])
