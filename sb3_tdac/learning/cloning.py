"""Starting from a teacher: recording its steps, and fitting an actor to its actions (behaviour cloning)."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from sb3_tdac.core.actions.amounts import squashed
from sb3_tdac.core.actions.heads import MIN_STD, ActionHead, GatedHead, Head, by_part
from sb3_tdac.core.checks import Misfit
from sb3_tdac.core.goal import Goal
from sb3_tdac.core.ranges import ENOUGH
from sb3_tdac.core.record import CONTINUED, TRUNCATED, Steps, leads_to_restart
from sb3_tdac.core.spaces import ActionRows, take
from sb3_tdac.core.weights import FlatWeights
from sb3_tdac.learning.engine import Engine
from sb3_tdac.logs.history import history_of
from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.policies.players import as_player
from sb3_tdac.policies.rules import BadAction
from sb3_tdac.sb3.boundary import Boundary
from sb3_tdac.sb3.policy import Parts

FEWEST_ROWS = 50
FIT_STEPS, BATCH, FIT_RATE = 2000, 256, 1e-2
HELD_OUT, MOST_HELD_OUT = 0.1, 5000  # the share of the rows on which the match is measured, and their number

SPREAD = 0.125  # of the teacher's own standard deviation, for continuous actions
STEADY_SPREAD = 0.05  # of half a range, where the teacher never varies, and so gives no scale
WHOLE_SPREAD = 0.3  # the least for whole numbers, so that the neighbours are still tried
DOUBT = 0.01  # the probability that is left for other discrete actions than the teacher's
NARROW = 0.05  # of half a range; a teacher with a smaller standard deviation is fitted in smaller steps
POOR_MATCH = 0.8

CHUNK = 256  # steps that are joined at a time, and counted on the progress bar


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


def doubts(match: Match, head: Head) -> Iterator[str]:
    """Reasons why learning may not start at the teacher's level."""
    if match.share < POOR_MATCH:
        yield (
            f"{match} So it may do much worse than the teacher. If the teacher is not random, give the policy all that "
            "the teacher knows (such as a PID's integral) in the observation, a history, more steps or wider layers."
        )
    if any(part.is_box and not part.learn_std and part.std > SPREAD for part in head.parts):
        yield "learn_std is False, so the policy keeps its wide spread as it learns. Lower log_std_init, or learn it."


def rehearse(engine: Engine, lessons: Steps, n_steps: int, per_episode: bool, advance: Callable[[float], Any]) -> bool:
    """
    Take an engine through a teacher's steps, once or more, as if each of its actions had been overridden. False if it
    has diverged.
    """
    n_rows, readings = len(lessons.rewards), engine.readings
    engine.interrupt()
    for count in range(n_steps):
        row = count % n_rows
        masks = None if lessons.masks is None else lessons.masks[row]
        if engine.act(take(lessons.observations, [row]), masks) is None:
            return False
        engine.disown(lessons.actions[row])
        if leads_to_restart(lessons.endings[row], per_episode):
            following = take(lessons.observations, [(row + 1) % n_rows])
        else:
            following = take(lessons.next_observations, [row])
        numbers = [lessons.infos[name][row] for name in engine.resources.info_names]  # type: ignore[index]
        if not engine.update_one(lessons.rewards[row], following, lessons.endings[row], numbers):
            return False
        if count == n_rows - 1:  # Further passes would count a wild reading again.
            extremes = readings.extremes.copy()
        if count % 1000 == 999:
            advance(1000 / n_steps)
    # A clone knows no more than these readings, however few they are, so their range is not a young one.
    readings.extremes[:] = extremes
    readings.n_seen[0] = max(readings.n_seen[0], ENOUGH)
    engine.interrupt()
    return True


def mean_places(actor: nn.Module, components: np.ndarray) -> np.ndarray:
    """For each component, where the last layer's weights for its mean are; no columns if there are none to find."""
    last = [*actor.modules()][-1]
    has_spread = (components["n_values"] == 0) & (components["std"] == 0)
    if not (type(last) is nn.Linear and last.bias is not None and has_spread.any()):
        return np.zeros((len(components), 0), np.int64)
    biases = sum(weights.numel() for weights in actor.parameters()) - last.out_features
    rows = biases - last.weight.numel() + components["at"] * last.in_features
    return np.column_stack([rows[:, None] + np.arange(last.in_features), biases + components["at"]])


def clone(pupil: "Pupil", places: np.ndarray, rng: np.random.Generator, advance: Callable[[float], Any]) -> Match:
    """
    Fit the actor to the teacher's actions, under the normaliser as it stands.

    :param places: Those of :func:`mean_places`.
    :param advance: Is told of each share of the work that is done.
    """
    order = rng.permutation(len(pupil.actions))
    held_out, fitted = np.split(order, [min(round(HELD_OUT * len(order)), MOST_HELD_OUT)])
    flat = FlatWeights(pupil.parts.actor)
    n_steps = min(max(len(order) // 6, FIT_STEPS // 4), FIT_STEPS)
    mean, square = torch.zeros(2, len(flat.vector)).to(flat.vector)
    paces = pupil.narrow_means(flat, places)
    for step in range(1, n_steps + 1):  # Adam. The first use of torch's own takes longer than a short fit.
        with torch.enable_grad():
            gradient = flat.gradient(pupil.loss(rng.choice(fitted, BATCH)))
        mean.lerp_(gradient, max(0.1, 1 / step))
        square.lerp_(gradient * gradient, max(0.01, 1 / step))
        rate = FIT_RATE * min(10 * step / n_steps, (1 + math.cos(math.pi * step / n_steps)) / 2)
        flat.vector.addcdiv_(paces * mean, square.sqrt() + 1e-8, value=-rate)
        if step % 100 == 0:
            advance(100 / n_steps)
    with torch.no_grad():
        return pupil.match(held_out)


class Pupil:
    """
    :ivar spread_outputs: For each component of a Box, the output that gives the spread to start from.
    :ivar entropy: The mean that those give the squashed draws of an ``AmountHead``.
    """

    entropy = 0.0

    def __init__(self, parts: Parts, lessons: Steps) -> None:
        self.parts, self.lessons = parts, lessons
        self.like = next(parts.actor.parameters())
        self.seen = parts.window.along(lessons) if parts.window else lessons.observations
        self.actions = ActionRows(parts.action_space).rows(lessons.actions)
        table = parts.head.components(parts.action_space)
        self.is_box = is_box = table["n_values"] == 0
        radius, least = np.where(is_box, table["radius"], 1), np.where(is_box, table["min_std"], MIN_STD)
        units = (self.actions - table["centre"]) / radius
        is_amount = table["unit"] > 0
        units[:, is_amount] = np.arctanh(squashed(table[is_amount], self.actions[:, is_amount]))
        self.rests = (self.actions == table["rest"]).all(1) & table["gate_at"].any()
        self._acts = ~self.rests | self.rests.all()  # The components behind a gate learn only from these rows.
        size = np.maximum(units[self._acts].std(0), 2 * least / SPREAD)
        spread = np.maximum(SPREAD * size, table["is_whole"] * WHOLE_SPREAD / radius)
        self.size = np.maximum(size, units.std(0)) * radius
        if is_amount.any():
            plain = np.maximum(self.actions.std(0), 2 * least / SPREAD * np.hypot(self.actions.mean(0), table["unit"]))
            self.size[is_amount] = plain[is_amount]
            spread[is_amount] = np.maximum(SPREAD * size, spread / np.hypot(self.actions.mean(0), 1))[is_amount]
        spread = np.maximum(spread, np.where(np.ptp(self.actions, axis=0) > 0, 0, STEADY_SPREAD))
        if is_amount.any():
            slopes = -2 * np.log(np.cosh(units[:, is_amount]))
            self.entropy = float(np.mean(slopes + np.log(spread[is_amount] * math.sqrt(2 * math.pi * math.e))))
        self.spread_outputs = np.log(np.expm1(spread - least)) - table["std_offset"]
        targets = np.where(is_box, units, self.actions - table["low"])
        sides = (self.actions >= table["high"]) * 1.0 - (self.actions <= table["low"])
        self._columns = [self._tensor(array).to(self.like) for array in (targets, sides, 1 / size, self.spread_outputs)]

    def loss(self, rows: np.ndarray) -> Tensor:
        """The mean over the action's components."""
        head, (targets, sides, *constants) = self.parts.head, self._columns
        widths = [part.n_components for part in head.parts]
        outputs = self._outputs(rows)
        total: Any = 0
        if isinstance(head, GatedHead):
            chances = self._tensor(np.where(self.rests[rows], 1 - DOUBT, DOUBT * self.rests.mean())).to(outputs)
            total = head.n_components * binary_cross_entropy_with_logits(outputs[:, -1], chances)
            outputs, rows = outputs[self._tensor(self._acts[rows])], rows[self._acts[rows]]
        columns = zip(*(tensor.split(widths, -1) for tensor in (targets[rows], sides[rows], *constants)), strict=True)
        for (part, piece, flags), own in zip(by_part(head, outputs, self._masks(rows)), columns, strict=True):
            if len(rows):
                total += _box_loss(part, piece, *own) if part.is_box else _choice_loss(part, piece, flags, own[0])
        return total / head.n_components

    def narrow_means(self, flat: FlatWeights, places: np.ndarray) -> Tensor:
        """Where the teacher uses little of a range, start the mean there. Returns each weight's share of a step."""
        paces, shares = torch.ones_like(flat.vector), 1 / (NARROW * self._columns[2])
        for index in np.flatnonzero(self.is_box) if places.size and flat.trainable.all() else ():
            if shares[index] < 1:
                own = self._tensor(places[index])
                paces[own], flat.vector[own] = shares[index], 0
                flat.vector[own[-1]] = self._columns[0][self._tensor(self._acts), index].mean()
        return paces

    def match(self, rows: np.ndarray) -> Match:
        chosen = self.parts.head(self._outputs(rows), self._masks(rows)).mode().reshape(len(rows), -1).cpu().numpy()
        errors = chosen - self.actions[rows]
        shares = np.where(self.is_box, 1 - np.square(errors / self.size).mean(0), (errors == 0).mean(0))
        return Match(max(float(shares.min()), 0.0), is_discrete=not self.is_box[shares.argmin()])

    def _masks(self, rows: np.ndarray) -> Tensor | None:
        return None if self.lessons.masks is None else self._tensor(self.lessons.masks[rows])

    def _outputs(self, rows: np.ndarray) -> Tensor:
        parts = self.parts
        vectors = parts.normalizer(self._tensor(parts.encoder(take(self.seen, rows))))
        return parts.actor(parts.encoder.split(vectors.to(self.like.dtype)))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.like.device)


def _box_loss(
    head: ActionHead, outputs: Tensor, targets: Tensor, sides: Tensor, weights: Tensor, spread_outputs: Tensor
) -> Tensor:
    """:param sides: 1 or -1 where the teacher's action lay on a bound. A mean further out is then just as right."""
    means, spreads = outputs[:, : head.n_components], outputs[:, head.n_components :]
    errors = (means - targets) * weights
    loss = (errors * (errors * sides <= 0)).square().mean(0).sum()
    return loss + 0.01 * (spreads - spread_outputs).square().mean(0).sum() if head.learn_std else loss


def _choice_loss(head: ActionHead, outputs: Tensor, masks: Tensor | None, targets: Tensor) -> Tensor:
    allowed = (torch.ones_like(outputs, dtype=torch.bool) if masks is None else masks).split(head.sizes, 1)
    losses, doubt = [], DOUBT / head.n_components
    for logits, flags, index in zip(outputs.split(head.sizes, 1), allowed, targets.long().split(1, 1), strict=True):
        logs = logits.masked_fill(~flags, -math.inf).log_softmax(1).masked_fill(~flags, 0)
        losses.append(-(1 - doubt) * logs.gather(1, index).mean() - doubt * (logs.sum(1) / flags.sum(1)).mean())
    return torch.stack(losses).sum()


def record_teacher(
    teacher: Any, env: VecEnv, goal: Goal, n_steps: int, rng: np.random.Generator, advance: Callable[[int], Any]
) -> Steps:
    """Reset ``env``, and let the teacher run it."""
    player = as_player(teacher, env)
    player.seed(rng)
    boundary = Boundary(env, goal=goal)
    boundary.reset()
    chunks = []
    while boundary.n_steps < n_steps:
        parts = []
        for _ in range(min(CHUNK, -((boundary.n_steps - n_steps) // env.num_envs))):
            try:
                actions = player.act(boundary.observations, boundary.masks(), boundary.starts)
            except BadAction as misfit:
                raise ValueError(
                    f"At step {boundary.n_steps + 1} the teacher returned {misfit.fact}, so nothing was learnt. "
                    f"{misfit.fix}"
                ) from None
            parts.append(boundary.step(actions))
        chunks.append(Steps.join(parts))
        advance(len(parts) * env.num_envs)
    steps = Steps.join(chunks)
    return _cut_at_starts(steps.take(np.argsort(steps.streams, kind="stable")))


def read_lessons(log: Transitions, observation_space: spaces.Space, action_space: spaces.Space, goal: Goal) -> Steps:
    steps = history_of(log, observation_space, action_space).steps
    columns = steps.infos or {}
    if missing := [name for name in goal.names if name not in columns]:
        raise ValueError(
            f"The log has no number called {missing[0]!r}, which per or limits names, so nothing was learnt. Give it "
            f"that column, with Transitions(..., infos={{{missing[0]!r}: ...}})."
        )
    for row in range(len(steps.rewards) if goal.names else 0):
        try:
            goal.read({name: columns[name][row] for name in goal.names})
        except Misfit as misfit:
            raise ValueError(
                f"Step {row + 1} of the log has {misfit.fact}, so nothing was learnt. {misfit.fix}"
            ) from None
    return steps._replace(actions=steps.actions.astype(action_space.dtype))


def check_remembered(steps: Steps, history: int) -> None:
    if history and (share := np.mean(steps.endings == CONTINUED)) < 0.5:
        raise ValueError(
            f"Only {share:.0%} of the log's rows are followed by their next step, so it shows no history, and nothing "
            "was learnt. Give it whole episodes, in the order in which they happened, or use history=0."
        )


def _cut_at_starts(steps: Steps) -> Steps:
    """A row that the next one does not follow on from ends as a time limit does."""
    is_last = np.append(steps.starts[1:] | (np.diff(steps.streams) != 0), True)
    return steps._replace(endings=np.where(is_last & (steps.endings == CONTINUED), TRUNCATED, steps.endings))
