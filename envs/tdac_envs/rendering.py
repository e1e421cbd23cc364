"""The render modes that SB3 and RL Zoo ask of whatever they make. Both show the latest observation."""

from typing import Any

import gymnasium as gym
import numpy as np

_HALF_HEIGHT, _WIDTH, _FULL_BAR = 64, 256, 100
_BAR, _BACKGROUND = np.array([[31, 119, 180], [255, 255, 255]], np.uint8)


class RenderedEnv(gym.Env):
    """
    Only ``render()`` shows anything, so a render mode costs training nothing.

    :param render_mode: ``"human"`` prints the observation, and ``"rgb_array"`` draws it as bars.
    """

    metadata: dict[str, Any] = {"render_modes": ["human", "rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode is {render_mode!r}, which is unknown. Use 'human', 'rgb_array' or None.")
        self.render_mode = render_mode or self.render_mode  # A subclass may have set its own.

    def render(self) -> Any:
        if self.render_mode == "human":
            print(np.array2string(self._shown(), precision=4, suppress_small=True))
        return _bars(self._shown().ravel()) if self.render_mode == "rgb_array" else None

    def _shown(self) -> np.ndarray:
        """The numbers of the latest observation."""
        raise NotImplementedError


def _bars(values: np.ndarray) -> np.ndarray:
    """One bar for each number, up or down from the middle, on a scale that is linear near 0 and then logarithmic."""
    width = max(_WIDTH, len(values))
    heights = np.arcsinh(values[np.arange(width) * len(values) // width]) / np.arcsinh(_FULL_BAR) * _HALF_HEIGHT
    levels = np.arange(_HALF_HEIGHT, -_HALF_HEIGHT, -1)[:, None] - 0.5
    return np.where((heights / levels >= 1)[..., None], _BAR, _BACKGROUND)
