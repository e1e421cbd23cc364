"""
The actor that learns, and the one that the user holds.

At first they are one. Once the user is to have an average, or an actor that has met its limits, the learner goes on in
a copy of the actor and of the statistics. From then on only a review of the run writes to the user's actor, so that
``predict``, ``save`` and ``export`` need change nothing.
"""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.weights import FlatWeights, has_hooks
from sb3_tdac.learning.engine import NORMALIZER, ActorState
from sb3_tdac.sb3.policy import Parts

FIRST_COST = 0.1**0.5  # standard deviations of the reward, at each step, that a limit's first excess costs
WEIGHTS, OBSERVATION_STATS, REWARD_STATS = range(3)  # among an actor's arrays


class Averager:
    """
    It is made anew with each engine.

    :param public: The parts of the user's policy.
    :param averages: Whether the model's settings ask for an average.
    :ivar learner: The parts that an engine is to work on. Call :meth:`follow` once it has laid out their weights.
    """

    def __init__(self, public: Parts, state: ActorState, averages: bool) -> None:
        self.public = self.learner = public
        self._state, self._reviews = state, state.reviews
        self._has_limits = len(state.reviews.validation.bounds) > 0
        self._tensors = dict(state.named_buffers())
        can_copy = not any(map(has_hooks, public.actor.modules()))
        if self._has_limits and not can_copy:
            raise ValueError("Under limits the actor is copied, and a copy would lose its hooks. Remove them.")
        self.may_differ = self._has_limits or (averages and can_copy)
        if self._reviews.is_apart and not (self.may_differ and torch.equal(_snapshot(public), self._tensors["shown"])):
            self._rejoin()
        if self._reviews.is_apart:
            self.learner = self._copy()
        self.is_apart = self._reviews.is_apart

    def follow(self, latest: Tensor, is_compiled: bool) -> None:
        """:param latest: The vector of which the learner's weights are views. It is saved with the state."""
        if not self.is_apart:
            return
        self._state.actor_latest = self._tensors["actor_latest"] = latest
        actor, normalizer, tensors = self.public.actor, self.public.normalizer, self._tensors
        weights = FlatWeights(actor, tuple(actor.buffers()) * is_compiled).vector
        self._shown = [_array(weights), *(_array(normalizer.get_buffer(name)) for name in NORMALIZER)]
        self._latest = [_array(latest), *(_array(tensors[f"latest_{name}"]) for name in NORMALIZER)]
        self._average, self._record, self._set_aside = (
            _array(tensors[name]) for name in ("actor_average", "shown", "set_aside")
        )
        self._seen = self._look()

    def is_current(self) -> bool:
        """False if the user has edited their policy, or loaded another state."""
        return self._reviews.is_apart == self.is_apart and (not self.is_apart or self._look() == self._seen)

    def average(self, n_updates: float, rate: float) -> None:
        """
        Take in a block of learning. If the two actors are to differ from now on, this is no longer current afterwards.

        :param rate: The average spans about the last ``1 / rate`` of the run.
        """
        reviews = self._reviews
        reviews.n_averaged += n_updates
        share = min(rate * n_updates / (reviews.n_averaged or 1), 1.0) if rate < math.inf else 1.0
        if not self.is_apart:
            if self.may_differ and (share < 1 or self._has_limits):
                self._part()
            return
        self._average += share * (self._latest[WEIGHTS] - self._average)
        if (
            reviews.validation.kept.is_known
        ):  # The user's actor stays, but their critic is the learner's, and needs its unit.
            _assign(self._shown[REWARD_STATS], self._latest[REWARD_STATS])
        else:
            self._show_average()

    def steer(self, span: float, n_rewards: float, spread: float, pace: float) -> None:
        """
        Under limits, call it after :meth:`average`. It sets the multipliers, and may start a validation. While that
        has a ``length``, the engine must take its most likely actions and learn nothing.

        :param span: The block's length in the goal's unit.
        :param spread: The standard deviation of its rewards.
        :param pace: From 0 to 1: how fast the multipliers are to move.
        """
        validation = self._reviews.validation
        totals, multipliers, usual = (self._tensors[name].numpy() for name in ("totals", "multipliers", "usual_costs"))
        scale = FIRST_COST * (spread or 1.0) * n_rewards
        multipliers[:] = validation.multipliers.steer(totals, span, validation.bounds, pace, scale)
        usual[:] = validation.multipliers.explored_means
        totals[:] = 0
        if self.is_apart and validation.begins():
            _join(self._set_aside, self._latest)
            if validation.is_recheck:
                _split(self._record, self._latest)
            else:
                _assign(self._latest[WEIGHTS], self._average)

    def validate(self, paid: float, span: float, elapsed: float) -> bool:
        """
        Take in a block of a validation, and say whether that was its last.

        :param elapsed: ``span``, with any idle steps.
        """
        validation, totals = self._reviews.validation, self._tensors["totals"].numpy()
        if is_last := validation.ends(totals, paid, span, elapsed):
            if validation.judge():
                self._show_average()
            _split(self._set_aside, self._latest)
        totals[:] = 0
        return is_last

    def _part(self) -> None:
        """Let the next engine work on a copy."""
        weights = parameters_to_vector(self.public.actor.parameters()).detach()
        for name in ("actor_latest", "actor_average"):
            self._tensors[name].copy_(weights)
        for name in NORMALIZER:
            self._tensors[f"latest_{name}"].copy_(self.public.normalizer.get_buffer(name))
        self._tensors["shown"].copy_(_snapshot(self.public))
        self._reviews.is_apart = True

    def _show_average(self) -> None:
        """Give the user the averaged actor, with the statistics as they are now."""
        for shown, new in zip(self._shown, [self._average, *self._latest[1:]], strict=True):
            _assign(shown, new)
        _join(self._record, self._shown)
        self._seen = self._look()

    def _look(self) -> tuple[bytes, bytes]:
        return _on_host(self._shown[WEIGHTS]).tobytes(), _on_host(self._shown[OBSERVATION_STATS]).tobytes()

    def _rejoin(self) -> None:
        """Learning goes on from the policy that the user saw, or made."""
        reviews, validation = self._reviews, self._reviews.validation
        reviews.is_apart = validation.kept.is_known = validation.kept.has_passed = False
        reviews.n_averaged = validation.length = validation.n_blocks = 0

    def _copy(self) -> Parts:
        actor, normalizer = copy.deepcopy(self.public.actor), copy.deepcopy(self.public.normalizer)
        FlatWeights(actor).vector.copy_(self._tensors["actor_latest"])
        for name in NORMALIZER:
            setattr(normalizer, name, self._tensors[f"latest_{name}"])
        return self.public._replace(actor=actor, normalizer=normalizer)


def _snapshot(parts: Parts) -> Tensor:
    """All that decides what a policy does."""
    weights = parameters_to_vector(parts.actor.parameters()).detach()
    return torch.cat([weights.double(), parts.normalizer.observation_stats.ravel()]).cpu()


def _array(tensor: Tensor) -> Any:
    """A NumPy view where there can be one, since a call into torch takes as long as ten steps."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _on_host(array: Any) -> np.ndarray:
    return array if type(array) is np.ndarray else array.numpy(force=True)


def _assign(target: Any, source: Any) -> None:
    target[...] = _on_host(source) if type(target) is np.ndarray else torch.as_tensor(source)


def _join(snapshot: np.ndarray, arrays: list[Any]) -> None:
    np.concatenate([_on_host(arrays[WEIGHTS]), _on_host(arrays[OBSERVATION_STATS]).ravel()], out=snapshot)


def _split(snapshot: np.ndarray, arrays: list[Any]) -> None:
    weights, statistics = np.split(snapshot, [len(arrays[WEIGHTS])])
    _assign(arrays[WEIGHTS], weights)
    _assign(arrays[OBSERVATION_STATS], statistics.reshape(arrays[OBSERVATION_STATS].shape))
