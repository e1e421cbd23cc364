"""Holding a file to ``predict`` before it is written."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_tdac.core.actions.rows import ActionRows
from sb3_tdac.core.checks import MaskCheck
from sb3_tdac.core.normalization import MEAN, VARIANCE
from sb3_tdac.core.spaces import bounds
from sb3_tdac.export.controller import Controller, Input
from sb3_tdac.policies.statistics import normalise

N_RUNS, FEWEST_RUNS, MOST_NUMBERS = 400, 40, 10**6  # Large observations get fewer runs, of about this many numbers.
NO_BOUND = 1e12  # Environments write bounds such as 3e38 for "none".

# One step of every run: from a batch of each input, any masks and the rows of the last actions, to rows of actions. It
# keeps its own state, but takes `predict`'s actions as those that were done, so that rounding cannot build up.
Step = Callable[[list[np.ndarray], np.ndarray | None, np.ndarray], np.ndarray]


class Trial:
    """Runs of made-up observations, which are long enough to fill a history and to outlast a held action."""

    def __init__(self, controller: Controller, holds: bool) -> None:
        """:param holds: Whether the file holds actions itself."""
        self.controller, self._rng, window = controller, np.random.default_rng(0), controller.parts.window
        self.length = 1 + (window.length + 1 if window else 0) + (controller.hold if holds else 0)
        self.n_runs = min(max(MOST_NUMBERS // (controller.parts.encoder.size * self.length), FEWEST_RUNS), N_RUNS)
        self._anchors = {part.key: self._amounts(part) for part in controller.inputs if part.is_amount}
        self._paces = 10 ** self._rng.uniform(-3, 0, (self.n_runs, 1))

    def draw(self) -> tuple[list[np.ndarray], np.ndarray | None]:
        """A step's inputs, as the user would give them, and its masks."""
        return self._as_given(self._observations(0)), self._masks()

    def check(self, step: Step) -> None:
        """Rounding can tip a near tie between two discrete actions, so a run or two may differ."""
        controller, state, is_wrong = self.controller, None, np.zeros(self.n_runs, bool)
        space, model = controller.parts.action_space, controller.model
        expected, example = np.zeros((self.n_runs, controller.parts.head.n_components)), ""
        for age in range(self.length):
            raw, masks = self._observations(age), self._masks()
            seen = normalise(raw.get(None, raw), controller.statistics, model.observation_space)
            options: dict[str, Any] = {} if masks is None else {"action_masks": masks}
            if self.length > 1:
                options |= {"state": state, "episode_start": np.full(self.n_runs, age == 0)}
            actions, state = model.predict(seen, deterministic=True, **options)
            found, expected = step(self._as_given(raw), masks, expected), ActionRows(space).rows(actions)
            differs = ~(np.abs(found - expected) <= self._tolerances(expected)).all(axis=1)
            if differs.any() and not example:
                row = differs.argmax()
                at = ", ".join(f"{part[row]!s:.100}" for part in raw.values())
                example = f"at {at} it gives {found[row]}, and predict {expected[row]}"
            is_wrong |= differs
        if is_wrong.sum() > max(self.n_runs // 200, 1):
            raise ValueError(
                f"The exported policy disagrees with predict in {is_wrong.sum()} of {self.n_runs} trials ({example}), "
                "so no file was written. Only the actor network is exported: move any change to predict into that "
                "network, or into the program that calls the file."
            )

    def _tolerances(self, actions: np.ndarray) -> np.ndarray:
        """A policy may use a tiny part of a wide range. In one, rounding often tips a whole number to its neighbour."""
        table = self.controller.parts.head.components(self.controller.parts.action_space)
        widths = table["high"] - table["low"]
        return np.maximum(1e-3 * np.ptp(actions, axis=0) + 1e-5 * widths, table["is_whole"] * (widths > 100))

    def _observations(self, age: int) -> dict[Any, np.ndarray]:
        """Some runs creep and others jump, so that a history's differences are of all sizes."""
        found = {}
        for part in self.controller.inputs:
            dtype = np.dtype(part.space.dtype)
            if part.is_amount:
                anchor = self._anchors[part.key]
                values = anchor + self._paces * (self._amounts(part) - anchor) if age else anchor
            else:
                low, high = (bound.clip(-NO_BOUND, NO_BOUND) for bound in bounds(part.space))
                values = self._rng.uniform(low - 0.49, high + 0.49, (self.n_runs, len(low))).clip(low, high)
            values = values if dtype.kind == "f" else values.round()
            found[part.key] = values.astype(dtype).reshape(-1, *part.space.shape or ())
        return found

    def _amounts(self, part: Input) -> np.ndarray:
        """Half lie where training has been, and half anywhere in the space, or well beyond training's range."""
        assert isinstance(part.space, spaces.Box)
        (least, most), (low, high) = bounds(part.space), self._usual(part)
        has_least, has_most = least > -NO_BOUND, most < NO_BOUND
        reach = np.where(high > low, 3 * (high - low), np.maximum(np.abs(low), 100))
        far_low = np.where(has_least, least, np.minimum(low, most) - reach)
        far_high = np.where(has_most, most, np.maximum(high, least) + reach)
        is_usual = (np.arange(self.n_runs)[:, None] % 2 == 0) & (high > low)
        low, high = np.where(is_usual, low, far_low), np.where(is_usual, high, far_high)
        return (low + (high - low) * self._rng.random(low.shape)).clip(least, most)

    def _usual(self, part: Input) -> np.ndarray:
        """A model with no ranges may still have its normaliser's statistics."""
        if part.has_range:
            return np.array([part.low, part.high])
        parts = self.controller.parts
        stats, index = parts.normalizer.observation_stats.numpy(force=True), list(parts.reader.parts).index(part.key)
        own = stats[:, sum(parts.reader.sizes[:index]) :][:, : len(part.low)]
        usual = own[MEAN] + [[-3], [3]] * np.sqrt(own[VARIANCE]) if own.size else np.zeros((2, len(part.low)))
        return self.controller.as_raw(part.key, usual)

    def _masks(self) -> np.ndarray | None:
        if not self.controller.has_masks:
            return None
        parts = [self._rng.random((self.n_runs, size)) for size in MaskCheck(self.controller.parts.action_space).sizes]
        return np.hstack([part >= part.mean(axis=1, keepdims=True) for part in parts])

    def _as_given(self, observations: dict[Any, np.ndarray]) -> list[np.ndarray]:
        return [part.as_given(observations[part.key]) for part in self.controller.inputs]
