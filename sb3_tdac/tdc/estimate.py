"""
A policy's value with an interval and warnings.

The network is linearised in its last layer, with gradients ``psi``. On the data, the TD fixed point of that linear
model lies at ``A^-1 b`` from the present weights, where ``A = E[rho psi (psi - gamma psi')']`` and
``b = E[rho delta psi]``. That gives how far the estimate still has to move, and its sandwich variance.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
import torch

from sb3_tdac.core.jacobian import row_gradients
from sb3_tdac.core.spaces import Batch, batch_size, take
from sb3_tdac.tdc.block import Block, Rows, target_inputs
from sb3_tdac.tdc.policies import ValuePolicy
from sb3_tdac.tdc.sources import LiveSource, LogSource, as_raw

if TYPE_CHECKING:
    from sb3_tdac.tdc.evaluation import PolicyEvaluation

ACTION_DRAWS = 64  # that stand for a stochastic target's action, where the actions cannot be listed
SMALL_NETWORK = 256  # parameters; such a network is linearised whole
LARGEST_LAYER = 2048  # parameters
NEIGHBOURS = 32
MOST_UNSUPPORTED = 0.1
LEAST_EFFECTIVE_ROWS = 200
TOLERANCE = 0.03  # of the values' size


@dataclass(frozen=True)
class Estimate:
    """
    :param value: The mean discounted value of the start observations.
    :param interval: 95% for the sampling noise of the data and of the starts, widened by any distance that training
        has still to go. It leaves out the error of a network that cannot represent the values, and anything that the
        data never show.
    :param warnings: Reasons to distrust both, in words; empty if none was found.
    """

    value: float
    interval: tuple[float, float]
    warnings: list[str]


def state_values(model: "PolicyEvaluation", observations: Batch) -> np.ndarray:
    values = [[model._network._numpy_values(*draw) for draw in part] for part in _state_inputs(model, observations)]
    return np.concatenate([np.mean(part, axis=0) for part in values])


def _state_inputs(model: "PolicyEvaluation", observations: Batch) -> Iterator[list[tuple[np.ndarray, ...]]]:
    """For each block of observations, the sets of network inputs whose mean value is V(s)."""
    policy = model._network
    for first in range(0, batch_size(observations), model._block_rows):
        part = take(observations, slice(first, first + model._block_rows))
        encoded = policy.encoder(part)
        if not policy.action_values:
            yield [(encoded, *policy._extras_and_heads(encoded))]
            continue
        target = model._target
        law = target(as_raw(model, part))
        n_draws = 1 if policy._has_heads or not (law.has_density or target.fixed.epsilon) else ACTION_DRAWS
        # Fixed, evenly spread draws make the result repeatable and leave the model's generators alone.
        generator = np.random.default_rng(0)
        ranks = target.uniform(n_draws, generator).argsort(axis=0)
        draws = [np.tile((rank + 0.5) / n_draws, (len(encoded), 1)) for rank in ranks]
        yield [(encoded, *target_inputs(policy, target, law, draw.copy)) for draw in draws]


def _linearised_names(policy: ValuePolicy) -> list[str]:
    trained = {name: weights for name, weights in policy.network.named_parameters() if weights.requires_grad}
    if sum(weights.numel() for weights in trained.values()) <= SMALL_NETWORK:
        return list(trained)
    names: list[str] = []
    for name in reversed(trained):
        names.append(name)
        if trained[name].ndim > 1:
            break
    return names if sum(trained[name].numel() for name in names) <= LARGEST_LAYER else []


def _gradients(policy: ValuePolicy, *inputs: np.ndarray) -> np.ndarray:
    tensors = [torch.as_tensor(array, device=policy.device) for array in inputs]
    return row_gradients(policy.network, _linearised_names(policy), policy._values, *tensors).double().cpu().numpy()


def gather_evidence(model: "PolicyEvaluation", source: LiveSource | LogSource) -> dict[str, Any] | None:
    """A summary of the data at the present weights that serves any start observations. It is saved with the model."""
    policy, generator, parts = model._network, np.random.default_rng(0), list(source.evidence())
    if not parts or not _linearised_names(policy):
        return None
    try:
        blocks = [model._make_block(rows, generator) for rows in parts]
    except ValueError:  # Learning has already refused these rows, and that must not stop a save.
        return None
    n_rows = sum(len(block.rewards) for block in blocks)
    with np.errstate(all="ignore"):
        moments = [0] * 7
        for block in blocks:
            moments = [total + part / n_rows for total, part in zip(moments, _moments(policy, block), strict=True)]
    if not all(np.isfinite(moment).all() for moment in moments):
        return None
    gram, a, b, noise, mean, weights, value_sq = map(np.asarray, moments)
    sizes, axes = np.linalg.eigh(gram)
    basis = axes[:, sizes > 1e-8 * sizes[-1]] / np.sqrt(sizes[sizes > 1e-8 * sizes[-1]])
    inverse = basis @ np.linalg.pinv(basis.T @ a @ basis) @ basis.T
    return {
        "weights": policy.parameters_to_vector(),
        "shift": inverse @ b,
        "covariance": inverse @ noise @ inverse.T / n_rows,
        "mean_weight": inverse @ mean,
        "mean_square_weight": inverse @ weights @ inverse.T / n_rows,
        "value_size": float(np.sqrt(value_sq)),
        "unsupported": _unsupported_share(model, parts[0], generator),
        "lowest": np.min([block.observations.min(axis=0) for block in blocks], axis=0),
        "highest": np.max([block.observations.max(axis=0) for block in blocks], axis=0),
    }


def _moments(policy: ValuePolicy, block: Block) -> tuple[np.ndarray, ...]:
    psi, next_psi = _gradients(policy, *block[:3]), _gradients(policy, *block[3:6])
    values = policy._numpy_values(*block[:3])
    td_errors = block.rewards + block.discounts * policy._numpy_values(*block[3:6]) - values
    weighted = block.ratios[:, None] * psi
    pushes = td_errors[:, None] * weighted
    a = weighted.T @ (psi - block.discounts[:, None] * next_psi)
    return psi.T @ psi, a, pushes.sum(0), pushes.T @ pushes, weighted.sum(0), weighted.T @ weighted, values @ values


def _unsupported_share(model: "PolicyEvaluation", rows: Rows, generator: np.random.Generator) -> float:
    """How often the target's action is unlike all those that were taken in the most similar states."""
    n_rows = len(rows.rewards)
    if n_rows < 2:
        return 1.0
    asked = np.arange(0, n_rows, max(n_rows // 512, 1))
    encoded = model._network.encoder(rows.observations)
    states = torch.as_tensor((encoded - encoded.mean(axis=0)) / np.maximum(encoded.std(axis=0), 1e-12))
    distances = torch.cdist(states[asked], states).numpy()
    distances[np.arange(len(asked)), asked] = np.inf
    nearest = distances.argsort(axis=1)[:, : min(NEIGHBOURS, n_rows - 1)]
    encode = model._network._encode_actions
    taken = encode(rows.actions)
    wanted = encode(model._target.act(take(rows.observations, asked), generator))
    own_gap, gap = (
        np.abs(taken[nearest] - actions[:, None]).max(axis=2).min(axis=1) for actions in (taken[asked], wanted)
    )
    return float(np.mean(gap > max(1.5 * np.quantile(own_gap, 0.9), 0.2)))


def estimate(model: "PolicyEvaluation", starts: Batch, evidence: dict[str, Any] | None) -> Estimate:
    values = state_values(model, starts)
    value, n_starts = float(values.mean()), len(values)
    if evidence is None:
        reason = (
            "There is no interval: the model has not converged on any data since its weights were set, or its last "
            f"layer has over {LARGEST_LAYER} weights. Call learn or learn_from."
        )
        return Estimate(value, (-np.inf, np.inf), [reason])
    parts = list(_state_inputs(model, starts))
    psi = sum(_gradients(model._network, *draw).sum(axis=0) / len(part) for part in parts for draw in part) / n_starts
    shift = float(psi @ evidence["shift"])
    data_error = 1.96 * np.sqrt(max(psi @ evidence["covariance"] @ psi, 0))
    start_error = (
        scipy.special.stdtrit(n_starts - 1, 0.975) * values.std(ddof=1) / np.sqrt(n_starts) if n_starts > 1 else 0
    )
    error = float(np.hypot(data_error, start_error)) + abs(shift)  # The shift's sign is too uncertain to lean on.
    effective_rows = (psi @ evidence["mean_weight"]) ** 2 / max(psi @ evidence["mean_square_weight"] @ psi, 1e-300)
    margin = 0.1 * (evidence["highest"] - evidence["lowest"])
    encoded = np.concatenate([part[0][0] for part in parts])
    outside = ((encoded < evidence["lowest"] - margin) | (encoded > evidence["highest"] + margin)).any(axis=1).mean()

    warnings = []
    if evidence["unsupported"] > MOST_UNSUPPORTED:
        warnings.append(
            f"In {evidence['unsupported']:.0%} of the logged states the target's action is rare or absent in the data, "
            "so its value there is a guess. Log a policy that is closer to the target, or explores more."
        )
    if outside > MOST_UNSUPPORTED:
        warnings.append(f"{outside:.0%} of the start observations lie outside the data. Log episodes that start there.")
    if effective_rows < LEAST_EFFECTIVE_ROWS:
        warnings.append(
            f"The effective sample size is only {effective_rows:.0f} transitions, so the interval itself is "
            "unreliable. Log more data, or data closer to the target."
        )
    if abs(shift) > max(data_error, TOLERANCE * max(abs(value), evidence["value_size"])):
        warnings.append(
            f"Training has not converged: the TD errors would move the value by {shift:+.3g}. Train longer."
        )
    return Estimate(value, (value - error, value + error), warnings)
