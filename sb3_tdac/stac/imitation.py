"""Starting STAC at a teacher's level: the critic and the statistics from its steps, and the actor from its actions."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.actions.heads import MIN_STD, ActionHead
from sb3_tdac.core.normalization import OBSERVATIONS
from sb3_tdac.core.record import TERMINATED, Steps
from sb3_tdac.core.spaces import take
from sb3_tdac.stac.engine import Engine, Parts
from sb3_tdac.stac.health import start_from_teacher
from sb3_tdac.stac.rules import EVENTS_NEEDED

FEWEST_ROWS = 50
CRITIC_UPDATES, MOST_PASSES = 60_000, 10
FIT_STEPS, BATCH, FIT_RATE = 2000, 256, 1e-2
FIT_WORK = 30  # updates that take as long as a step of the fit, for the progress bar
HELD_OUT, MOST_HELD_OUT = 0.1, 5000  # the share of the rows on which the match is measured, and their number

SPREAD = 0.125  # of the teacher's own standard deviation, for continuous actions
WHOLE_SPREAD = 0.3  # the least for whole numbers, so that the neighbours are still tried
DOUBT = 0.01  # the probability that is left for the other values of a discrete action
POOR_MATCH = 0.8

# A policy that starts out good needs its statistics to stay put, and small steps.
SETTLED_COUNT, SETTLED_AGE = 1_000_000, 1_000_000
# Each step also shakes the actions, whatever their scale. Below this spread the actor's steps shrink in proportion.
FULL_PACE_SPREAD = 0.1
# What that shaking costs grows with the TD errors. If they exceed this many times the teacher's reward per step, as
# where a set point jumps, the steps shrink in proportion again, down to a least share.
FULL_PACE_ERROR, LEAST_SHARE = 4.0, 0.2


class Match(NamedTuple):
    """
    :param share: Of the teacher's discrete actions that the actor repeats, or of the variance of its continuous ones
        that the actor explains; for the worst component.
    """

    share: float
    is_discrete: bool

    def __str__(self) -> str:
        what = "repeats {:.1%} of" if self.is_discrete else "explains {:.1%} of the variance of"
        return f"The policy {what.format(self.share)} the teacher's actions, on steps that it was not fitted to."


def imitate(engine: Engine, lessons: Steps, rng: np.random.Generator, advance: Callable[[int], Any]) -> Match | None:
    """
    The critic goes first, since its steps set the normaliser. Returns ``None`` if it has diverged.

    :param engine: Has one stream.
    :param advance: Is told of progress, up to :func:`amount_of_work`.
    """
    engine.interrupt()
    engine.book.sums[:] = 0
    if not _replay(engine, lessons, advance):
        return None
    engine.interrupt()
    counts = engine.parts.normalizer.counts
    counts[OBSERVATIONS] = max(counts[OBSERVATIONS].item(), SETTLED_COUNT)
    start_from_teacher(engine.book.health, SETTLED_AGE)
    engine.book.estimates.events = EVENTS_NEEDED  # A teacher needs no search.
    pupil = _Pupil(engine.parts, lessons)
    if engine.parts.head.is_box:
        share = min(pupil.least_spread / FULL_PACE_SPREAD, 1) * _calm(engine.book.sums, lessons.rewards)
        engine.book.health.caution = 1 - share
    return _clone(pupil, rng, advance)


def doubts(match: Match, head: ActionHead) -> Iterator[str]:
    """Reasons why learning may not start at the teacher's level."""
    if match.share < POOR_MATCH:
        yield (
            f"{match} So it may do much worse than the teacher. If the teacher is not random, give the policy all that "
            "the teacher knows (such as a PID's integral) in the observation, more steps, or a wider net_arch."
        )
    if head.is_box and not head.learn_std and head.std > SPREAD:
        yield "learn_std is False, so the policy keeps its wide spread as it learns. Lower log_std_init, or learn it."


def amount_of_work(n_rows: int) -> int:
    return _n_replayed(n_rows) + FIT_WORK * FIT_STEPS


def _calm(sums: np.ndarray, rewards: np.ndarray) -> float:
    """:param sums: The number of the critic's updates, and the sum of their squared TD errors."""
    allowed, error = FULL_PACE_ERROR * float(np.abs(rewards).mean()), math.sqrt(sums[1] / sums[0])
    return max(allowed / error, LEAST_SHARE) if error > allowed else 1.0


def _n_replayed(n_rows: int) -> int:
    return min(max(CRITIC_UPDATES, n_rows), MOST_PASSES * n_rows)


def _replay(engine: Engine, lessons: Steps, advance: Callable[[int], Any]) -> bool:
    """Learn from the steps as if each of our actions had been overridden; False if the critic has diverged."""
    n_rows = len(lessons.rewards)
    for count in range(_n_replayed(n_rows)):
        row, after = count % n_rows, (count + 1) % n_rows
        if engine.act(take(lessons.observations, slice(row, row + 1)), None) is None:
            return False
        engine.disown()
        ending = lessons.endings[row]
        source, at = (lessons.observations, after) if ending == TERMINATED else (lessons.next_observations, row)
        if not engine.update_one(lessons.rewards[row], take(source, slice(at, at + 1)), ending):
            return False
        if count % 1000 == 999:
            advance(1000)
    return True


def _clone(pupil: "_Pupil", rng: np.random.Generator, advance: Callable[[int], Any]) -> Match:
    """Fit the actor to the teacher's actions, under the normaliser as it stands."""
    order = rng.permutation(len(pupil.actions))
    held_out, fitted = np.split(order, [min(round(HELD_OUT * len(order)), MOST_HELD_OUT)])
    trainable = [weights for weights in pupil.parts.actor.parameters() if weights.requires_grad]
    optimizer = torch.optim.Adam(trainable, FIT_RATE, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, FIT_RATE, FIT_STEPS, pct_start=0.1, cycle_momentum=False)
    for _ in range(FIT_STEPS if trainable else 0):
        with torch.enable_grad():
            pupil.loss(rng.choice(fitted, BATCH)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        advance(FIT_WORK)
    with torch.no_grad():
        return pupil.match(held_out)


class _Pupil:
    def __init__(self, parts: Parts, lessons: Steps) -> None:
        self.parts, self.lessons, self.like = parts, lessons, next(parts.actor.parameters())
        head, self.actions = parts.head, lessons.actions.reshape(len(lessons.actions), -1).astype(np.float64)
        if head.is_box:
            units = (self.actions - head.centre) / head.radius
            size = np.maximum(units.std(0), 2 * MIN_STD / SPREAD)
            spread = np.maximum(SPREAD * size, head.is_whole * WHOLE_SPREAD / head.radius)
            self.size, self.units = size * head.radius, self._tensor(units).to(self.like)
            self.least_spread = float(spread.min())
            self.weights = self._tensor(1 / size).to(self.like)
            self.spread_output = self._tensor(np.log(np.expm1(spread - MIN_STD)) - head.std_offset).to(self.like)

    def loss(self, rows: np.ndarray) -> Tensor:
        head, outputs = self.parts.head, self._outputs(rows)
        if head.is_box:
            means, spreads = outputs[:, : head.n_components], outputs[:, head.n_components :]
            loss = ((means - self.units[rows]) * self.weights).square().mean()
            return loss + 0.01 * (spreads - self.spread_output).square().mean() if head.learn_std else loss
        masks = None if self.lessons.masks is None else self._tensor(self.lessons.masks[rows])
        allowed = (torch.ones_like(outputs, dtype=torch.bool) if masks is None else masks).split(head.sizes, 1)
        chosen = self._tensor(self.actions[rows] - head.starts).long().split(1, 1)
        losses = []
        for logits, flags, index in zip(outputs.split(head.sizes, 1), allowed, chosen, strict=True):
            logs = logits.masked_fill(~flags, -math.inf).log_softmax(1).masked_fill(~flags, 0)
            losses.append(-(1 - DOUBT) * logs.gather(1, index).mean() - DOUBT * (logs.sum(1) / flags.sum(1)).mean())
        return torch.stack(losses).mean()

    def match(self, rows: np.ndarray) -> Match:
        masks = None if self.lessons.masks is None else self._tensor(self.lessons.masks[rows])
        chosen = self.parts.head(self._outputs(rows), masks).mode().reshape(len(rows), -1).cpu().numpy()
        errors = chosen - self.actions[rows]
        if self.parts.head.is_box:
            return Match(max(1 - float(np.square(errors / self.size).mean(0).max()), 0.0), is_discrete=False)
        return Match(float((errors == 0).mean(0).min()), is_discrete=True)

    def _outputs(self, rows: np.ndarray) -> Tensor:
        parts = self.parts
        vectors = parts.normalizer(self._tensor(parts.encoder(take(self.lessons.observations, rows))))
        return parts.actor(parts.encoder.split(vectors.to(self.like.dtype)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.like.device)
