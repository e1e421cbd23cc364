"""What STAC's two backends share, and all that it has learnt besides its policy."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from sb3_tdac.learning.engine import Engine, Resources
from sb3_tdac.learning.limits import Validation
from sb3_tdac.learning.state import ActorState, Reviews
from sb3_tdac.sb3.policy import Parts
from sb3_tdac.stac.alarms import Alarms
from sb3_tdac.stac.context import ESTIMATES, SETTINGS, STREAM, TALLY, Context
from sb3_tdac.stac.course import Course
from sb3_tdac.stac.ladder import Ladder
from sb3_tdac.stac.tuning import BLOCK


@dataclass(kw_only=True)
class StacReviews(Reviews):
    alarms: Alarms
    course: Course = field(default_factory=Course)
    ladder: Ladder = field(default_factory=Ladder)
    estimates: np.ndarray = field(default_factory=lambda: np.zeros(1, ESTIMATES))
    tally: np.ndarray = field(default_factory=lambda: np.zeros(1, TALLY))


def new_state(parts: Parts, n_streams: int, n_limits: int) -> ActorState:
    actor = parameters_to_vector(parts.actor.parameters()).detach()
    critic = parameters_to_vector(parts.critic.parameters()).detach()
    state = ActorState(
        parts,
        StacReviews(validation=Validation.zeros(n_limits), alarms=Alarms(np.zeros(parts.encoder.size))),
        dict.fromkeys(("spread_totals", "mean_paces"), parts.head.n_components),
        ("actor_traces", "critic_traces"),
        critic_centre=critic,
        actor_squares=torch.zeros_like(actor),
        critic_squares=torch.zeros_like(critic),
        actor_traces=actor.new_zeros(n_streams, len(actor)),
        critic_traces=critic.new_zeros(n_streams, len(critic)),
    )
    state.get_buffer("mean_paces").fill_(1)
    return state


class StacEngine(Engine):
    """:param paces_means: Whether a narrow Gaussian's mean is to take smaller steps."""

    def __init__(self, parts: Parts, resources: Resources, paces_means: bool) -> None:
        super().__init__(parts, resources)
        for name, network in (("actor", parts.actor), ("critic", parts.critic)):
            if sum(weights.numel() for weights in network.parameters()) != len(self.tensors[f"{name}_squares"]):
                raise ValueError(
                    "A network has changed size, so its traces and step sizes no longer fit. Build a new model, with "
                    "net_arch or features_extractor_class in policy_kwargs."
                )
        reviews, head = resources.state.reviews, parts.head
        self.tally = reviews.tally.view(np.float64)
        shared = "multipliers", "usual_costs", "totals", "spread_totals", "mean_paces"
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
                mean_places=_mean_places(parts.actor, self.components, paces_means),
                observation_stats=observation_stats,
                reward_stats=reward_stats,
                counts=counts,
                sums=resources.sums,
                rng=resources.rng,
                **{name: self.tensors[name].numpy() for name in shared},
            )
        self.context.streams["is_fresh"] = False

    def steps_left(self) -> int:
        return BLOCK - int(self.tally.item(0))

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


def _mean_places(actor: nn.Module, components: np.ndarray, is_wanted: bool) -> np.ndarray:
    """``Context.mean_places``. Those of a discrete component are not used."""
    last = [*actor.modules()][-1]
    is_possible = type(last) is nn.Linear and last.bias is not None
    if not (is_wanted and is_possible and ((components["n_values"] == 0) & (components["std"] == 0)).any()):
        return np.zeros((len(components), 0), np.int64)
    assert isinstance(last, nn.Linear)
    biases = sum(weights.numel() for weights in actor.parameters()) - last.out_features
    rows = biases - last.weight.numel() + components["at"] * last.in_features
    return np.column_stack([rows[:, None] + np.arange(last.in_features), biases + components["at"]])
