"""To be deleted once ``comparison/`` and ``zoo.py`` no longer import it."""

from typing import Any

from sb3_tdac.sb3.evaluations import takes_masks as takes_masks


def Heuristic(function: Any, action_space: Any) -> Any:
    return function
