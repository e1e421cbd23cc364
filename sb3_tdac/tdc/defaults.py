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

LINEAR, MLP, SPIRAL, OWN = "linear", "MLP", "spiral", "the user's own"
LONGEST_HORIZON = 100
FIRST_SHARE = 1e-4  # of a run, which counts as done at its first step
MLP_UNIT = 10.0  # Values spread over 1 to 30 times the rewards' spread, and an MLP learns best with outputs near 1.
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

    :param aux_learning_rate: ``None`` follows ``learning_rate``.
    :param unit: One unit of the network's output, in spreads of the reward.
    :param level_pace: The level's step size, as a multiple of alpha.
    """

    learning_rate: Rate
    aux_learning_rate: Rate | None = None
    projection_radius: float | None = None
    step_rule: str = "adagrad"
    normalize_observations: bool = False
    normalize_rewards: bool = True
    policy_kwargs: dict[str, Any] = {}  # noqa: RUF012
    unit: float = 1.0
    level_pace: float = 0.1


def network_kind(policy_class: type, policy_kwargs: dict[str, Any]) -> str:
    kinds = {LinearPolicy: LINEAR, MlpPolicy: MLP, SpiralPolicy: SPIRAL}
    if policy_kwargs.get("value_net_class"):
        return OWN
    return next((kind for base, kind in kinds.items() if issubclass(policy_class, base)), OWN)


def tuned(rule: str, network: str, has_level: bool) -> Defaults:
    if network == LINEAR:
        # Standardising takes a constant off linear values, which only a level can put back. A step is a small share of
        # a large unit, since where rewards are rare the unit is their whole size, and a larger step would overshoot.
        return Defaults(Annealed(1), Annealed(3), normalize_observations=has_level, unit=10.0, level_pace=0.03)
    if network == SPIRAL:
        return Defaults(Annealed(0.25), Annealed(2.5))
    if rule == "GTD2" and network == MLP:
        # It learns only through omega, so it needs room there. Its weights never see the mean TD error, so its level
        # must be quick.
        for_mlp = {"normalize_observations": True, "policy_kwargs": _NORMALIZED_MLP}
        return Defaults(Annealed(0.1), Annealed(0.02), 1.0, unit=3.0, level_pace=3.0, **for_mlp)  # type: ignore[arg-type]
    if rule in ("GTD2", "TDC") and network == OWN:  # It may have no LayerNorm, and then needs the whole correction.
        return Defaults(Annealed(0.07), None, 3.0, level_pace=4.0)
    # A full correction squares the rate at which errors fade, so on a slowly mixing task it all but stops learning.
    # LayerNorm keeps TD stable with far less of one.
    wide = Defaults(Annealed(0.25), Annealed(0.025))
    if rule == "TDC":  # A large omega is mostly noise, which the Hessian term passes on.
        wide = wide._replace(aux_learning_rate=Annealed(0.0025), projection_radius=0.01)
    if network == MLP:
        wide = wide._replace(normalize_observations=True, policy_kwargs=_NORMALIZED_MLP, unit=MLP_UNIT)
    return wide


def plain(rule: str | None, network: str, is_wide: bool, has_level: bool, gamma: float) -> Defaults:
    """
    :param rule: The built-in class that the model derives from, if any.
    :param is_wide: Whether the policy is ``MlpPolicy``, with its own network or the user's.
    """
    if rule == "TDRC":
        found = Defaults(LinearSchedule(0.5, 0.0, 1.0))
        for_mlp = {"learning_rate": LinearSchedule(0.05, 0.0, 1.0), "normalize_observations": True}
        for_mlp |= {"policy_kwargs": _NORMALIZED_MLP}
    else:
        # The paper's rates overshoot on a wide network. Its Hessian term grows with the square of omega, and without
        # a bound that blows up on values in the hundreds.
        rates = (1e-3, 5e-3) if is_wide else (0.01, 0.05)
        found = Defaults(*rates, step_rule="sgd", normalize_rewards=False)
        for_mlp = {"projection_radius": 3.0}
    if network != MLP:
        return found
    # Without a level, values are up to a horizon's worth of rewards.
    unit = MLP_UNIT if has_level else 1 / max(1 - gamma, 1 / LONGEST_HORIZON)
    return found._replace(unit=unit, **for_mlp)  # type: ignore[arg-type]
