"""Each mechanism of the estimate: the problem that it is for, and the names in `intervals` that switch it off."""

import numpy as np

from sb3_tdac.evaluation.intervals import fixed_point, targets
from scripts.decisions.runs import Case

TARGETED, BALANCE = Case("targeted shops", logged=False), Case("balance")


def without_ratios(*arguments):
    target = targets.as_labels(*arguments)
    return target._replace(ratios=np.ones(len(target.ratios)))


def uncalibrated(scores, wanted, taken):
    return np.maximum(scores[np.arange(len(taken)), taken], 1e-3)


def even_chances(problem, x):
    return np.full((problem.sample.n_rows, problem.action_space.n), 1 / problem.action_space.n, np.float32)


SWITCHES = {
    "ratios": (Case("shops"), {"assess.as_labels": without_ratios}),
    "a fitted logger": (TARGETED, {"assess.predict_actions": even_chances, "fixed_point.LEAST_EVIDENCE": 1e9}),
    "calibration": (Case("lost sales", logged=False), {"targets.calibrated": uncalibrated, "assess.LEAST_LEVELS": 99}),
    "segments": (TARGETED, {"fixed_point.LEAST_EVIDENCE": 1e9}),
    "fences": (Case("mistyped shops"), {"fixed_point.WILD": 0.0}),
    "products": (Case("regulator", logged=False), {"fixed_point.PRODUCT_SIZE": 0.0}),
    "radial basis functions": (BALANCE, {"assess.MOST_RBFS": 1}),
    "columns by action": (Case("regulator", logged=False), {"fixed_point.MOST_CROSSED": 0}),
    "a chosen ridge": (Case("subscriptions"), {"fixed_point.RIDGES": np.ones(1)}),
    "a ridge for the weights": (
        TARGETED,
        {"fixed_point.choose_ridges": lambda own, _, choose=fixed_point.choose_ridges: choose(own, False)},
    ),
    "graded actions": (Case("lost sales"), {"assess.LEAST_LEVELS": 99}),
    "the second fit": (BALANCE, {"assess.SMALL_RIDGE": 0.0}),
    "its traces": (BALANCE, {"assess.TRACE": 0.0}),
    "ratios of densities": (Case("regulator"), {"targets.ENOUGH_RATIOS": np.inf}),
}
