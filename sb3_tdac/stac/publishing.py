"""
The actor that learns, and the one that the user holds.

At first they are one. Once the user is to have an average, or an actor that has met its limits, the learner goes on in
a copy of the actor and of the statistics. From then on only a review of the run writes to the user's actor, so that
``predict``, ``save`` and ``export`` need change nothing.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.flat import FlatWeights
from sb3_tdac.core.watch import has_hooks
from sb3_tdac.stac.engine import Parts
from sb3_tdac.stac.state import NORMALIZER, State

WEIGHTS, OBSERVATION_STATS, REWARD_STATS = range(3)  # among an actor's arrays


class Publisher:
    """
    It is made anew with each engine.

    :param public: The parts of the user's policy.
    :param may_differ: Whether the model's settings let the two actors differ.
    :ivar learner: The parts that an engine is to work on. Call :meth:`follow` once it has laid out their weights.
    """

    def __init__(self, public: Parts, state: State, may_differ: bool) -> None:
        self.public, self.learner, self._reviews = public, public, state.reviews
        self._tensors = dict(state.named_buffers())
        self.may_differ = may_differ and not any(map(has_hooks, public.actor.modules()))  # A copy would lose some.
        if self._reviews.is_apart and not (self.may_differ and torch.equal(_snapshot(public), self._tensors["shown"])):
            self._rejoin()
        if self._reviews.is_apart:
            self.learner = self._copy()
        self.is_apart = self._reviews.is_apart

    def follow(self, state: State, latest: Tensor, is_compiled: bool) -> None:
        """:param latest: The vector of which the learner's weights are views. It is saved with the state."""
        if not self.is_apart:
            return
        state.actor_latest = self._tensors["actor_latest"] = latest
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

    def part(self) -> None:
        """Let the next engine work on a copy."""
        weights = parameters_to_vector(self.public.actor.parameters()).detach()
        for name in ("actor_latest", "actor_average"):
            self._tensors[name].copy_(weights)
        for name in NORMALIZER:
            self._tensors[f"latest_{name}"].copy_(self.public.normalizer.get_buffer(name))
        self._tensors["shown"].copy_(_snapshot(self.public))
        self._reviews.is_apart = True

    def average(self, share: float) -> None:
        self._average += share * (self._latest[WEIGHTS] - self._average)

    def show_average(self) -> None:
        """Give the user the averaged actor, with the statistics as they are now."""
        for shown, new in zip(self._shown, [self._average, *self._latest[1:]], strict=True):
            _assign(shown, new)
        _join(self._record, self._shown)
        self._seen = self._look()

    def show_unit(self) -> None:
        """The user's critic is the learner's, so it needs the present unit even where their actor stays as it is."""
        _assign(self._shown[REWARD_STATS], self._latest[REWARD_STATS])

    def begin_trial(self, of_shown: bool) -> None:
        """Set the learner's own weights aside, and act by the user's actor or by the average."""
        _join(self._set_aside, self._latest)
        if of_shown:
            _split(self._record, self._latest)
        else:
            _assign(self._latest[WEIGHTS], self._average)

    def end_trial(self) -> None:
        _split(self._set_aside, self._latest)

    def _look(self) -> tuple[bytes, bytes]:
        return _on_host(self._shown[WEIGHTS]).tobytes(), _on_host(self._shown[OBSERVATION_STATS]).tobytes()

    def _rejoin(self) -> None:
        """Learning goes on from the policy that the user saw, or made."""
        reviews, trials = self._reviews, self._reviews.trials
        reviews.is_apart, reviews.n_averaged = False, 0.0
        trials.length, trials.n_blocks, trials.kept.is_known, trials.kept.has_passed = 0, 0, False, False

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
