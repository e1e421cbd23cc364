"""What passes between STAC's loop and its backends."""

from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np
import torch

from sb3_tdac.core.randomness import Draws
from sb3_tdac.core.schedules import rate_at
from sb3_tdac.core.spaces import Batch
from sb3_tdac.core.step_rules import STEP_RULES
from sb3_tdac.stac import settings as at
from sb3_tdac.stac.search import Search

if TYPE_CHECKING:
    from sb3_tdac.stac.stac import STAC

# With gamma = 1 nothing fixes the level of the values, and normalised steps push it steadily one way. The critic's
# error therefore loses this share of the mean value, which changes no difference between values.
ANCHOR = 0.02

_read_attributes = attrgetter(
    *("learning_rate", "critic_learning_rate", "average_reward_learning_rate", "average_reward_from", "gamma"),
    *("projection_radius", "reset_delay", "trace_decay", "ent_coef", "step_rule", "search_flat_rewards"),
)


class Stepper:
    """The arrays that pass between the loop and a backend, allocated once."""

    def __init__(self, model: "STAC") -> None:
        shape = (model.n_envs, model.policy._head.n_components)
        self.draws = Draws(model._streams["acting"], shape)
        self.actions, self.rewards = np.zeros(shape), np.zeros(model.n_envs)
        self.shaped_actions = self.actions.reshape(model.n_envs, *model.policy._head.shape)
        self.action_dtype = model.action_space.dtype
        self.no_endings = np.full(model.n_envs, at.CONTINUED)
        self.raw_observations: Batch = None
        self.observations = np.zeros(0)
        self.search = Search(model._state.estimates.numpy())
        self.settings = np.zeros(at.N_SETTINGS)
        self._read: tuple = ()
        self.read_settings(model)

    def read_settings(self, model: "STAC") -> None:
        """Take up the model's attributes, which a callback may have changed."""
        if (values := _read_attributes(model)) == self._read:
            return
        model._check_arguments()
        self._read, settings, gamma, delay = values, self.settings, model.gamma, model.reset_delay
        rates = [(index, name, getattr(model, name)) for index, name in enumerate(model._rate_names)]
        self.schedules = [entry for entry in rates if callable(entry[2])]
        for index, name, rate in rates:
            settings[index] = rate_at(name, rate, 1.0, model._n_updates)
        settings[at.GAMMA], settings[at.TRACE_DECAY], settings[at.ENT_COEF] = gamma, model.trace_decay, model.ent_coef
        settings[at.RADIUS], settings[at.RULE] = model._radius, STEP_RULES.index(model.step_rule)
        settings[at.FROM_REWARD] = model.average_reward_from == "reward"
        normalised_steps = model.step_rule != "sgd" and model.policy.optimizer_class is not torch.optim.SGD
        settings[at.ANCHOR] = ANCHOR if gamma == 1 and normalised_steps else 0
        settings[at.WARM_START] = normalised_steps and model.average_reward_from == "td_error"
        settings[at.RESET_DISCOUNT] = gamma ** (1 + delay)
        settings[at.RESET_STEPS] = 1 + delay
        settings[at.RESET_DURATION] = (1 - gamma ** (1 + delay)) / (1 - gamma) if gamma < 1 else 1 + delay
