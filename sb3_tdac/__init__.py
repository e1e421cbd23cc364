"""Off-policy evaluation and fast actor-critics for Stable-Baselines3. Importing registers ``tdac/*``."""

import tdac_envs  # noqa: F401
from sb3_tdac import presets
from sb3_tdac.comparison.compare import compare
from sb3_tdac.core.errors import DivergenceError, RunWarning
from sb3_tdac.core.step_rules import ByUpdate
from sb3_tdac.evaluation import evaluate_average_reward
from sb3_tdac.evaluation.evaluate import evaluate_policies
from sb3_tdac.evaluation.simulate import simulate_policies
from sb3_tdac.fitting.simulator import fit_simulator
from sb3_tdac.search.find import find_policy
from sb3_tdac.stac import STAC
from sb3_tdac.tdac import TDAC
from sb3_tdac.tdc import GTD2, TD, TDC, TDRC, FixedPolicy, PolicyEvaluation, Transitions

__all__ = [
    "GTD2",
    "STAC",
    "TD",
    "TDAC",
    "TDC",
    "TDRC",
    "ByUpdate",
    "DivergenceError",
    "FixedPolicy",
    "PolicyEvaluation",
    "RunWarning",
    "Transitions",
    "compare",
    "evaluate_average_reward",
    "evaluate_policies",
    "find_policy",
    "fit_simulator",
    "presets",
    "simulate_policies",
]

# Saved models name these classes by their public path, so that private modules stay free to move.
ByUpdate.__module__ = FixedPolicy.__module__ = __name__
