"""
Finding the scale at which a wide Box's actions matter.

An untrained Gaussian fills its whole range. Where the bound is only generous, nearly all its actions are then too large
to learn from. So the first blocks climb a ladder of ranges near 0, each some times wider than the last, with the actor
held still. Learning starts on the last rung that did not pay clearly less than a narrower one, which is often the top.
Small actions may only cost where large ones pay, so the climb ends early only once some rung has beaten doing nothing.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

LEAST_FACTOR, MOST_RUNGS = 4.0, 8


@dataclass
class Ladder:
    """
    :param radius: Half the width of the present rung; 0 unless the ladder is being climbed.
    :param factor: From one rung to the next.
    :param chosen: The radius to start from, as things stand. If all pay clearly less than nothing, it is the best.
    :param nothing: The score of actions that are all next to 0, which come before the first rung.
    :param best: The highest score so far, and ``spread`` what counts as clearly less.
    :param checksum: Of the actor as the ladder left it. Weights that the user has set are not touched.
    """

    radius: float = 0.0
    factor: float = 0.0
    chosen: float = 0.0
    chosen_score: float = 0.0
    nothing: float = 0.0
    best: float = 0.0
    spread: float = 0.0
    has_best: bool = False
    checksum: float = 0.0

    def begin(self, actor: nn.Module, components: np.ndarray, radius: float) -> None:
        parts = wide_components(components, radius)
        self.factor = max(LEAST_FACTOR, (parts["radius"].max() / radius) ** (1 / MOST_RUNGS))
        with torch.no_grad():
            _last(actor).weight[parts["at"].tolist()] *= torch.as_tensor(radius / parts["radius"][:, None]).to(
                _last(actor).weight
            )
        self._place(actor, parts, radius / LEAST_FACTOR**2)

    def climb(
        self, actor: nn.Module, components: np.ndarray, first: float, score: float, spread: float, counts: bool
    ) -> None:
        """
        Judge the present rung, and go to the next or stop.

        :param first: The radius of the first rung.
        :param counts: False if this score broke a limit, so that a wider rung need not match it.
        """
        parts = wide_components(components, first)
        is_less = self.has_best and score < self.best - self.spread
        if self.radius < first:
            self.nothing = score
        elif not (is_less and self.chosen and score <= self.chosen_score):
            self.chosen, self.chosen_score = self.radius, score
        if counts and (not self.has_best or score > self.best):
            self.best, self.spread, self.has_best = score, spread, True
        is_past_a_peak = is_less and self.best > self.nothing + self.spread
        if is_past_a_peak or self.radius >= parts["radius"].max():
            self._place(actor, parts, self.chosen)
            self.radius = 0.0
        else:
            self._place(actor, parts, first if self.radius < first else self.radius * self.factor)

    def stop_if_edited(self, actor: nn.Module) -> None:
        if self.radius and not math.isclose(_checksum(actor), self.checksum, rel_tol=1e-9):
            self.radius = 0.0

    def give_up(self, actor: nn.Module, components: np.ndarray, first: float) -> None:
        """Go to the whole range, unless the user has frozen the weights."""
        if self.radius and all(weights.requires_grad for weights in actor.parameters()):
            self._place(actor, wide_components(components, first), math.inf)
        self.radius = 0.0

    @torch.no_grad()
    def _place(self, actor: nn.Module, parts: np.ndarray, radius: float) -> None:
        """Set the biases, so that the actions fill the range of this radius that is nearest to 0."""
        shares, bias = np.minimum(radius / parts["radius"], 1), _last(actor).bias
        means = np.clip(-parts["centre"] / parts["radius"], shares - 1, 1 - shares)
        spreads = np.log(np.expm1(shares * np.logaddexp(parts["std_offset"], 0))) - parts["std_offset"]
        bias[[*parts["at"].tolist(), *parts["spread_at"].tolist()]] = torch.as_tensor(np.append(means, spreads)).to(
            bias
        )
        self.radius, self.checksum = radius, _checksum(actor)


def wide_components(components: np.ndarray, first: float) -> np.ndarray:
    """Those of a Box that may be 0, and that span more than the ladder's first two rungs."""
    holds_zero = (components["low"] <= 0) & (components["high"] >= 0)
    return components[(components["n_values"] == 0) & holds_zero & (components["radius"] > LEAST_FACTOR * first)]


def _last(actor: nn.Module) -> nn.Linear:
    return [*actor.modules()][-1]  # type: ignore[return-value]


def _checksum(actor: nn.Module) -> float:
    return sum(weights.detach().double().abs().sum().item() for weights in actor.parameters())
