"""What diagnostics may know of a model that evaluates a policy."""

import copy
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from sb3_tdac.logs.transitions import Transitions
from sb3_tdac.tdc.block import Estimand
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.reference import Rule


class Snapshot(NamedTuple):
    """
    :param policy: The model's own, as is ``aux``: copy them before any change.
    :param rule_name: ``None`` for a user's own rule.
    :param spare_rule: Gives the rule with a copy of its present memory, so that calling it leaves the run alone.
    :param log: What it is learning from, if that is no environment.
    :param means: Those of ``centering.py``, which count if the model ``has_level``.
    """

    policy: ValuePolicy
    aux: nn.Module
    estimand: Estimand
    rule_name: str | None
    spare_rule: Callable[[], Rule]
    has_learnt: bool
    log: Transitions | None
    has_level: bool
    means: np.ndarray


def spare_copy(model: Any, shared: Collection[str]) -> Any:
    """A copy with its own attributes, and its own copies of its class's containers, except for the ``shared`` ones."""
    spare, kinds = copy.copy(model), (dict, list, set, deque, np.ndarray, Tensor)
    inherited = {name: value for kind in reversed(type(model).__mro__) for name, value in vars(kind).items()}
    own = {name: value for name, value in inherited.items() if isinstance(value, kinds) and name[:2] != "__"}
    memo = {id(model): spare} | {id(value): value for name, value in vars(model).items() if name in shared}
    for name, value in (own | vars(spare)).items():
        with suppress(TypeError, RuntimeError):  # An open file, say, cannot be copied.
            vars(spare)[name] = copy.deepcopy(value, memo)
    return spare
