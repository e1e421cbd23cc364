"""Models whose actions depend on earlier steps. They act through ``predict``, and have no probabilities to give."""

from numbers import Real
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm


def memory_of(model: Any) -> str | None:
    """The argument that gives a model a memory, as it would be written; ``None`` if it has none."""
    if isinstance(model, BaseAlgorithm):
        for name, plain in ("history", 0), ("action_repeat", 1):
            if isinstance(value := getattr(model, name, plain), Real) and value != plain:
                return f"{name}={value!r}"
    return None
