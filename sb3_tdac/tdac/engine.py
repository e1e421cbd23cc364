"""What TDAC's two backends share, and all that it has learnt besides its policy and its buffer."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.weights import FlatWeights
from sb3_tdac.kernels.tiles import TILE
from sb3_tdac.learning.engine import ActorState, Engine, Resources, Reviews
from sb3_tdac.learning.limits import Validation
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.tdac.context import ESTIMATES, SETTINGS, STREAM, TALLY, Context, Minibatch
from sb3_tdac.tdac.replay import NOWHERE, Rows

BLOCK, BLOCK_UNDER_LIMITS = 64, 256  # transitions between reviews of the run
MOST_PAIRS = 4


@dataclass(kw_only=True)
class TdacReviews(Reviews):
    """:param recent: Running means of the blocks' ``paid`` and ``elapsed``."""

    estimates: np.ndarray = field(default_factory=lambda: np.zeros(1, ESTIMATES))
    tally: np.ndarray = field(default_factory=lambda: np.zeros(1, TALLY))
    recent: np.ndarray = field(default_factory=lambda: np.zeros(2))


def new_state(parts: Parts, n_limits: int) -> ActorState:
    actor = parameters_to_vector(parts.actor.parameters()).detach()
    critics = parameters_to_vector(parts.critic.parameters()).detach().reshape(len(parts.critic), -1)  # type: ignore[arg-type]
    return ActorState(
        parts,
        TdacReviews(validation=Validation.zeros(n_limits)),
        {},
        actor_anchor=actor,
        actor_moments=actor.new_zeros(2, len(actor)),
        critic_moments=critics.new_zeros(len(critics), 2, critics.shape[1]),
        critic_targets=critics,
    )


class TdacEngine(Engine):
    """
    :param settings: Values for the fields of ``SETTINGS``.
    :ivar n_pairs: Of opposite draws of the amounts, at which the actor consults a critic in each state.
    """

    def __init__(self, parts: Parts, resources: Resources, rows: Rows, settings: dict[str, Any]) -> None:
        super().__init__(parts, resources)
        self.actor_weights, self.critic_weights = FlatWeights(parts.actor), FlatWeights(parts.critic)
        self.actor_vector = self.actor_weights.vector
        sizes = self.tensors["actor_moments"].shape[1], self.tensors["critic_targets"].numel()
        if sizes != (len(self.actor_vector), len(self.critic_weights.vector)):
            raise ValueError(
                "A network has changed size, so its optimizer's state no longer fits. Build a new model, with net_arch "
                "or features_extractor_class in policy_kwargs."
            )
        self.amounts = np.flatnonzero(self.components["n_values"] == 0).copy()
        self.choices = np.flatnonzero(self.components["n_values"]).copy()
        self.n_pairs = min(2 * len(self.amounts), MOST_PAIRS)
        reviews, head = resources.state.reviews, parts.head
        n_limits = len(reviews.validation.bounds)
        largest = np.nanmax([settings["batch_size"], settings["largest_batch"]])
        self._block = BLOCK_UNDER_LIMITS if n_limits else BLOCK
        self._tally = reviews.tally.view(np.float64)
        self.context = Context(
            exchange=self.inputs,
            rows=rows,
            batch=Minibatch.zeros(TILE * math.ceil(largest / TILE)),
            settings=np.array([tuple(settings[name] for name in SETTINGS.names or ())], SETTINGS)[0],
            estimates=reviews.estimates[0],
            tally=reviews.tally[0],
            streams=self.per_stream("streams", dtype=STREAM),
            observations=self.per_stream("observations", parts.encoder.size),
            masks=self.per_stream("masks", head.n_flags, dtype=bool),
            actions=self.per_stream("actions", head.n_components),
            costs=self.per_stream("costs", n_limits),
            uniform=self.per_stream("uniform", head.n_components),
            likeliest=self.per_stream("likeliest", head.n_components),
            amounts=self.amounts,
            choices=self.choices,
            measures=np.zeros(3),
            clock=resources.clock,
            sums=resources.sums,
            rng=resources.rng,
            **{name: self.tensors[name].numpy() for name in ("multipliers", "usual_costs", "totals")},
        )

    def update_once(self) -> bool:
        """Learn from one minibatch; False, with the weights untouched, if that would diverge."""
        raise NotImplementedError

    def steps_left(self) -> int:
        return math.ceil(self._block / self.resources.n_streams) - int(self._tally.item(0))

    def interrupt(self) -> None:
        super().interrupt()
        self.context.streams[:] = self.context.costs[:] = 0
        self.context.rows.present[:] = NOWHERE

    def clear_tally(self) -> None:
        self._tally[:] = self.context.totals[:] = 0

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self.actor_vector.device)
