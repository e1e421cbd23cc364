"""What STAC's two backends share, and all that it has learnt besides its policy."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from sb3_tdac.learning.engine import ActorState, Engine, Resources, Reviews
from sb3_tdac.learning.limits import Validation
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.stac.context import ESTIMATES, SETTINGS, STREAM, TALLY, Context
from sb3_tdac.stac.health import Alarms, Course
from sb3_tdac.stac.tuning import BLOCK


@dataclass(kw_only=True)
class StacReviews(Reviews):
    alarms: Alarms
    course: Course = field(default_factory=Course)
    counts_episodes: bool = False  # as of the last review
    estimates: np.ndarray = field(default_factory=lambda: np.zeros(1, ESTIMATES))
    tally: np.ndarray = field(default_factory=lambda: np.zeros(1, TALLY))


def new_state(parts: Parts, n_streams: int, n_limits: int) -> ActorState:
    actor = parameters_to_vector(parts.actor.parameters()).detach()
    critic = parameters_to_vector(parts.critic.parameters()).detach()
    return ActorState(
        parts,
        StacReviews(validation=Validation.zeros(n_limits), alarms=Alarms(np.zeros(parts.encoder.size))),
        {},
        ("actor_traces", "critic_traces"),
        critic_centre=critic,
        actor_squares=torch.zeros_like(actor),
        critic_squares=torch.zeros_like(critic),
        actor_traces=actor.new_zeros(n_streams, len(actor)),
        critic_traces=critic.new_zeros(n_streams, len(critic)),
    )


class StacEngine(Engine):
    """:ivar tally: The context's, as a vector."""

    def __init__(self, parts: Parts, resources: Resources) -> None:
        super().__init__(parts, resources)
        for name, network in (("actor", parts.actor), ("critic", parts.critic)):
            if sum(weights.numel() for weights in network.parameters()) != len(self.tensors[f"{name}_squares"]):
                raise ValueError(
                    "A network has changed size, so its traces and step sizes no longer fit. Build a new model, with "
                    "net_arch or features_extractor_class in policy_kwargs."
                )
        reviews, head = resources.state.reviews, parts.head
        self.tally = reviews.tally.view(np.float64)
        shared = "multipliers", "usual_costs", "totals"
        with parts.normalizer.host_arrays() as (observation_stats, reward_stats, counts):
            self.context = Context(
                exchange=self.inputs,
                settings=np.zeros(1, SETTINGS)[0],
                estimates=reviews.estimates[0],
                tally=reviews.tally[0],
                streams=self.per_stream("streams", dtype=STREAM),
                clock=resources.clock,
                observations=self.per_stream("observations", parts.encoder.size),
                masks=self.per_stream("masks", head.n_flags),
                actions=self.per_stream("actions", head.n_components),
                noise=self.per_stream("noise", head.n_components),
                observation_stats=observation_stats,
                reward_stats=reward_stats,
                counts=counts,
                sums=resources.sums,
                rng=resources.rng,
                **{name: self.tensors[name].numpy() for name in shared},
            )

    def steps_left(self) -> int:
        return math.ceil((BLOCK - self.tally.item(0)) / self.resources.n_streams)

    def disown(self, done: Any) -> None:
        """The actor is to learn nothing from this step."""
        super().disown(done)
        self.context.streams[0].is_overridden = True

    def clear_traces(self) -> None:
        self.tensors["actor_traces"].zero_()
        self.tensors["critic_traces"].zero_()

    def interrupt(self) -> None:
        super().interrupt()
        self.clear_traces()
        self.context.streams[:] = 0
        self.context.tally.n_endings += 1
