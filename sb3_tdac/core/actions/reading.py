"""Reads what a policy function or an SB3 policy returns as a :class:`Law`."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import distributions as td

from sb3_tdac.core.actions.box_laws import FromTorch, Gaussian, RoundedGaussian
from sb3_tdac.core.actions.distributions import GatedActions
from sb3_tdac.core.actions.laws import Choices, Gated, Law, certain_law, is_integer_box
from sb3_tdac.core.actions.truncated_normal import TruncatedNormal
from sb3_tdac.core.spaces import choices


def as_law(result: Any, space: spaces.Space, n_rows: int) -> Law:
    """
    :param result: A distribution, a list with one for each discrete component, or the actions themselves.
    """
    shape = (n_rows, math.prod(space.shape or ()))
    if isinstance(result, GatedActions):
        main, chance = as_law(result.inner.distribution, space, n_rows), result.logit.detach().sigmoid()
        return Gated(main, result.rest.cpu().numpy(), chance.cpu().numpy(), result.is_countable)
    if isinstance(result, np.ndarray | torch.Tensor):
        actions = np.asarray(result)
        if actions.size != math.prod(shape):
            raise _misfit(f"an array of shape {actions.shape}", space, n_rows)
        return certain_law(space, actions.reshape(shape))
    parts = result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(part, td.Distribution) for part in parts):
        raise _misfit(f"a {type(result).__name__}", space, n_rows)
    parts = [_componentwise(part) for part in parts]
    try:
        return _box_law(parts, space, shape) if isinstance(space, spaces.Box) else _discrete_law(parts, space, shape)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise _misfit(repr(result), space, n_rows) from error


def _componentwise(distribution: Any) -> Any:
    if isinstance(distribution, td.Independent):
        return _componentwise(distribution.base_dist)
    if type(distribution) is td.TransformedDistribution and distribution.event_shape:
        return td.TransformedDistribution(_componentwise(distribution.base_dist), distribution.transforms)
    if isinstance(distribution, td.MultivariateNormal) and not distribution.scale_tril.tril(-1).any():
        return td.Normal(distribution.mean, distribution.stddev)
    return distribution


def _rows(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A parameter with one row for each observation. One without rows holds for them all."""
    tensor = tensor.cpu()
    return tensor.reshape(shape) if tensor.numel() == math.prod(shape) else tensor.reshape(1, -1).expand(shape)


def _box_law(parts: list[Any], space: spaces.Space, shape: tuple[int, int]) -> Law:
    (distribution,) = parts
    if isinstance(distribution, td.Normal):
        distribution = td.Normal(_rows(distribution.loc, shape), _rows(distribution.scale, shape))
    if is_integer_box(space):
        if not isinstance(distribution, td.Normal | TruncatedNormal):
            raise TypeError("only a Gaussian is rounded")
        return RoundedGaussian(space, distribution)
    if isinstance(distribution, td.Normal):
        return Gaussian(space, distribution)
    if distribution.event_shape or isinstance(distribution, td.Categorical | td.Bernoulli):
        raise TypeError("clipping is defined only for independent continuous components")
    return FromTorch(space, distribution if isinstance(distribution, TruncatedNormal) else distribution.expand(shape))


def _discrete_law(parts: list[Any], space: spaces.Space, shape: tuple[int, int]) -> Law:
    sizes, starts = choices(space)
    tables = [_probabilities(part) for part in parts]
    if len(tables) != len(sizes):
        (joint,) = tables
        tables = list(_rows(joint, (shape[0], int(sizes.sum()))).split(sizes.tolist(), dim=1))
    if [table.shape[-1] for table in tables] != sizes.tolist():
        raise TypeError("wrong number of actions")
    arrays = [_rows(table, (shape[0], table.shape[-1])).double().numpy() for table in tables]
    return Choices([array / array.sum(axis=1, keepdims=True) for array in arrays], starts)


def _probabilities(part: Any) -> torch.Tensor:
    """From the logits where it was given those: a mask may leave only actions whose float32 probability is 0."""
    binary = isinstance(part, td.Bernoulli)
    if "logits" in vars(part) and "probs" not in vars(part):
        logits = part.logits.double()
        return torch.stack([-logits, logits], -1).sigmoid() if binary else logits.softmax(-1)
    return torch.stack([1 - part.probs, part.probs], -1) if binary else part.probs


def _misfit(what: str, space: spaces.Space, n_rows: int) -> ValueError:
    general = "a torch distribution of independent components, such as Categorical or Normal"
    wanted = "actions, or a Normal to be rounded" if is_integer_box(space) else general
    return ValueError(
        f"For {n_rows} observations the policy returned {what}, which does not describe actions in {space}. Return "
        f"{wanted}, with a row for each observation."
    )
