"""All that STAC has learnt besides its policy, how that is saved, and how earlier releases saved it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from sb3_tdac.core.state import LearnerState
from sb3_tdac.stac.alarms import Alarms
from sb3_tdac.stac.book import ESTIMATES, N_EXTREMES, STREAM, Estimates, Tally
from sb3_tdac.stac.course import Course
from sb3_tdac.stac.engine import Parts
from sb3_tdac.stac.ladder import Ladder
from sb3_tdac.stac.limits import Trials

NORMALIZER = ("observation_stats", "reward_stats", "counts")


@dataclass
class Reviews:
    """
    What the reviews of the run keep from block to block.

    :param is_apart: Whether the learner has an actor and statistics of its own, so that the policy's may differ.
    :param n_averaged: The updates that the average has followed.
    """

    course: Course
    alarms: Alarms
    trials: Trials
    ladder: Ladder
    is_apart: bool = False
    n_averaged: float = 0.0


class State(LearnerState):
    """Each field of ``reviews`` is saved as a tensor under its own name, so a later release can add and drop fields."""

    def __init__(self, parts: Parts, n_streams: int, n_limits: int) -> None:
        actor, critic = (parameters_to_vector(network.parameters()).detach() for network in parts[:2])
        n_shown = len(actor) + parts.normalizer.observation_stats.numel()
        shapes: dict[str, Any] = {"learnt": len(ESTIMATES.names or ()), "tally": len(Tally._fields)}
        shapes |= dict.fromkeys(("prices", "aims", "totals"), n_limits)
        shapes |= dict.fromkeys(("spread_totals", "mean_paces"), parts.head.n_components)
        shapes |= {f"latest_{name}": parts.normalizer.get_buffer(name).shape for name in NORMALIZER}
        shapes |= {"shown": n_shown, "set_aside": n_shown * (n_limits > 0)}
        shapes |= {"extremes": (int(parts.reader.is_amount.sum()), 2, N_EXTREMES)}
        vectors = {f"actor_{name}": torch.zeros_like(actor) for name in ("squares", "latest", "average")}
        super().__init__(
            {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()},
            ("actor_traces", "critic_traces"),
            **vectors,
            critic_centre=critic,
            critic_squares=torch.zeros_like(critic),
            actor_traces=actor.new_zeros(n_streams, len(actor)),
            critic_traces=critic.new_zeros(n_streams, len(critic)),
        )
        self.get_buffer("mean_paces").fill_(1)
        self.reviews = Reviews(Course(), Alarms(np.zeros(parts.encoder.size)), Trials.zeros(n_limits), Ladder())

    @property
    def estimates(self) -> Estimates:
        return self.get_buffer("learnt").numpy().view(ESTIMATES)[0]

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        tensors = super().state_dict(*arguments, **keywords)
        for key, owner, name in _leaves(self.reviews, "reviews"):
            tensors[key] = torch.tensor(getattr(owner, name), dtype=torch.float64)
        return tensors

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        tensors = self._migrated(dict(state_dict)) if "estimates" in state_dict else dict(state_dict)
        for key, owner, name in _leaves(self.reviews, "reviews"):
            own, saved = getattr(owner, name), tensors.pop(key, None)
            if saved is not None and isinstance(own, np.ndarray):
                torch.from_numpy(own).copy_(saved)
            elif saved is not None:
                setattr(owner, name, type(owner).__annotations__[name](saved.item()))
        return super().load_state_dict(tensors, strict, assign)

    def _migrated(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """From formats 1 and 2. Learning goes on from the saved policy, at the pace that the run had reached."""
        old = dict(zip(_OLD_ESTIMATES, tensors["estimates"].tolist(), strict=False))
        old |= {"memory": old.get("n_ordinary", 0.0), "duration": 1.0}
        learnt = torch.tensor([old.get(name, 0.0) for name in ESTIMATES.names or ()], dtype=torch.float64)
        age = tensors["health"][_OLD_AGE] if "health" in tensors else torch.zeros(())
        kept = {name: tensor for name, tensor in tensors.items() if name.endswith(("_squares", "_traces", "_centre"))}
        reviews = {"course.age": age, "is_apart": False, "n_averaged": 0, "alarms.is_untaught": False}
        reviews["ladder.radius"] = 0
        fresh = {name: torch.zeros_like(tensor) for name, tensor in self.named_buffers()}
        fresh["mean_paces"] += 1
        return fresh | kept | {"learnt": learnt} | {f"reviews.{k}": torch.as_tensor(v) for k, v in reviews.items()}


_OLD_ESTIMATES = (
    "average_reward",
    "mean_value",
    "n_events",
    "first_reward",
    "n_ordinary",
    "ordinary_mean",
    "ordinary_variance",
)
_OLD_ESTIMATES += ("n_terminations", "", "n_overridden")  # type: ignore[assignment]
_OLD_AGE = 5


def _leaves(owner: Any, prefix: str) -> Iterator[tuple[str, Any, str]]:
    for name in (field.name for field in fields(owner)):
        if is_dataclass(value := getattr(owner, name)):
            yield from _leaves(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", owner, name


def new_decisions(parts: Parts, n_streams: int) -> dict[str, np.ndarray]:
    """The fields of a ``Book`` that hold the actions under way. With them a run resumes in the middle of one."""
    widths = {"observations": parts.encoder.size, "masks": parts.head.n_flags}
    widths |= dict.fromkeys(("actions", "noise"), parts.head.n_components)
    arrays = {"streams": np.zeros(n_streams, STREAM)}
    if parts.window:  # for a `Memory`
        widths |= {"windows": parts.encoder.size, "applied": parts.head.n_components}
        arrays["has_past"] = np.zeros(n_streams, bool)
    return arrays | {name: np.zeros((n_streams, n)) for name, n in widths.items()}


def restored_decisions(saved: dict[str, np.ndarray], average_reward: float) -> dict[str, np.ndarray]:
    """Writable copies. Format 2 kept an action's rewards and durations, where there are now their surpluses."""
    decisions = {name: array.copy() for name, array in saved.items()}
    if "streams" in saved:
        old, new = saved["streams"], np.zeros(len(saved["streams"]), STREAM)
        for name in set(old.dtype.names or ()) & set(STREAM.names or ()):
            new[name] = old[name]
        if "gain" in (old.dtype.names or ()):
            new["surplus"] = old["gain"] - average_reward * old["duration"]
            new["gap"] = old["reward"] - average_reward * old["elapsed"]
        decisions["streams"] = new
    return decisions
