"""
What the arguments of policy evaluation are if a user leaves them out.

A step size means something only beside its step rule, its network and its units. So there are two sets. A built-in rule
whose steps the user leaves alone gets the *tuned* one, which ``scripts/tdc/accuracy.py`` measures. Anything else gets
the *plain* one, in which a step size is that of the rule's own paper.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_tdac.core.step_rules import Rate
from sb3_tdac.tdc.policies import LinearPolicy, MlpPolicy, SpiralPolicy

LONGEST_HORIZON = 100
FIRST_SHARE = 1e-4  # of a run, which counts as done at its first step
_NORMALIZED_MLP = {"activation_fn": nn.LeakyReLU, "layer_norm": True}


@dataclass(frozen=True)
class Annealed:
    """
    Adagrad divides the n-th step by ``sqrt(n)``. With this schedule the steps of a run of length T are
    ``size / sqrt(T)``, as in TDC's theorem, times a half cosine that falls from 1 to 0. Its long tail of small steps
    averages the noise away.
    """

    size: float

    def __call__(self, progress_remaining: Any) -> Any:
        done = np.maximum(1 - progress_remaining, FIRST_SHARE)
        return self.size * np.sqrt(done) * (1 + np.cos(np.pi * done)) / 2


class Defaults(NamedTuple):
    """
    The fields are named as the arguments are.

    :param policy_kwargs: For a built-in MLP, as is ``unit``.
    :param unit: One unit of the network's output, in spreads of the reward. Values spread over 1 to 30 of those.
    :param level_pace: The level's step size, as a multiple of alpha.
    """

    learning_rate: Rate
    aux_learning_rate: Rate | None
    projection_radius: float | None
    step_rule: str
    normalize_observations: bool
    normalize_rewards: bool
    policy_kwargs: dict[str, Any]
    unit: float = 10.0
    level_pace: float = 0.1


# For each rule: the sizes of alpha and beta, and the radius. Without a size, beta is alpha.
_TUNED_LINEAR = {"TD": (2, None, None), "TDC": (2, 2, None), "GTD2": (2, 6, None), "TDRC": (2, None, None)}
# On a wide network a large omega is mostly noise, which the Hessian term passes on. A small ball does for TDC what
# kappa does for TDRC. GTD2 learns only through omega, so it needs room there, and a network with less curvature.
# Its weights never see the mean TD error, so its level must be quick.
_TUNED_NETWORK = {
    "TD": (0.25, None, None),
    "TDC": (0.25, 0.0025, 0.01),
    "GTD2": (0.07, 0.07, 3.0),
    "TDRC": (0.25, None, None),
}
_GTD2_MLP: dict[str, Any] = {"policy_kwargs": {}, "unit": 1.0, "level_pace": 4.0}


def tuned(rule: str, policy_class: type, has_own_network: bool, has_level: bool) -> Defaults:
    is_linear = issubclass(policy_class, LinearPolicy) and not has_own_network
    is_mlp = issubclass(policy_class, MlpPolicy) and not has_own_network
    size, aux_size, radius = (_TUNED_LINEAR if is_linear else _TUNED_NETWORK)[rule]
    if issubclass(policy_class, SpiralPolicy) and aux_size:
        aux_size, radius = 10 * size, None
    return Defaults(
        learning_rate=Annealed(size),
        aux_learning_rate=Annealed(aux_size) if aux_size else None,
        projection_radius=radius,
        step_rule="adagrad",
        # Standardising takes a constant off linear values, which only a level can put back.
        normalize_observations=is_mlp or (is_linear and has_level),
        normalize_rewards=True,
        policy_kwargs=_NORMALIZED_MLP,
    )._replace(**_GTD2_MLP if rule == "GTD2" and is_mlp else {})


def plain(rule: str | None, policy_class: type, has_own_network: bool) -> Defaults:
    """:param rule: The built-in class that the model derives from, if any."""
    is_wide = issubclass(policy_class, MlpPolicy)
    is_mlp = is_wide and not has_own_network
    if rule == "TDRC":
        rate = LinearSchedule(0.05 if is_mlp else 0.5, 0.0, 1.0)
        return Defaults(rate, None, None, "adagrad", is_mlp, True, _NORMALIZED_MLP)
    # The paper's rates overshoot on a wide network. Its Hessian term grows with the square of omega, and without a
    # bound that blows up on values in the hundreds.
    rates = (1e-3, 5e-3) if is_wide else (0.01, 0.05)
    return Defaults(*rates, 3.0 if is_mlp else None, "sgd", False, False, {})


def mlp_unit(gamma: float) -> float:
    """Without centring, values are up to a horizon's worth of rewards, and an MLP learns best with outputs near 1."""
    return 1 / max(1 - gamma, 1 / LONGEST_HORIZON)
