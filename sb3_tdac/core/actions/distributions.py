"""Distributions of actions in the environment's units, in float64."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.functional import logsigmoid

from sb3_tdac.core.actions.truncated_normal import TruncatedNormal

# The logit of doing nothing that a gate's entropy is measured from. Doing nothing also saves the
# cost of exploring, so at even odds a gate would shut wherever the best action is small.
GATE_PRIOR = -2.0


class ActionDistribution(ABC):
    """Has the methods of SB3's distributions. ``distribution`` is the torch one, or a list of them."""

    distribution: Any

    @abstractmethod
    def log_prob(self, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self) -> Tensor: ...

    @abstractmethod
    def mode(self) -> Tensor: ...

    @abstractmethod
    def quantile(self, uniform: Tensor) -> Tensor:
        """The actions that uniform draws, one for each component, stand for."""

    def mean_log_prior(self) -> Any:
        """With the entropy, minus the divergence from the distribution that exploring should tend to."""
        return 0.0

    def sample(self) -> Tensor:
        mode = self.mode()
        return self.quantile(torch.rand(mode.shape, dtype=torch.float64, device=mode.device).reshape(len(mode), -1))

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()


class BoxActions(ActionDistribution):
    """:param limits: The space's bounds. They are the distribution's, except for a component that cannot vary."""

    def __init__(
        self, distribution: TruncatedNormal, limits: Tensor, shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.distribution, self._limits, self._shape, self._dtype = distribution, limits, shape, dtype

    def log_prob(self, actions: Tensor) -> Tensor:
        loc = self.distribution.loc
        actions = torch.as_tensor(actions, device=loc.device).reshape(-1, loc.shape[1])
        return self.distribution.log_prob(actions).sum(1).to(self._dtype)

    def entropy(self) -> Tensor:
        return self.distribution.entropy().sum(1).to(self._dtype)

    def mode(self) -> Tensor:
        return self.distribution.mode.clamp(*self._limits).reshape(-1, *self._shape)

    def quantile(self, uniform: Tensor) -> Tensor:
        return self.distribution.icdf(uniform).clamp(*self._limits).reshape(-1, *self._shape)


class WholeActions(BoxActions):
    """The nearest whole number to a Gaussian's draw. The entropy is that of the Gaussian, before rounding."""

    def log_prob(self, actions: Tensor) -> Tensor:
        loc = self.distribution.loc
        actions = torch.as_tensor(actions).to(loc).reshape(-1, loc.shape[1])
        return self.distribution.log_mass(actions - 0.5, actions + 0.5).sum(1).to(self._dtype)

    def mode(self) -> Tensor:
        return super().mode().round().long()

    def quantile(self, uniform: Tensor) -> Tensor:
        return super().quantile(uniform).round().long()


class DiscreteActions(ActionDistribution):
    def __init__(self, parts: list[Categorical], starts: list[int], shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.parts, self._starts, self._shape, self._dtype = parts, starts, shape, dtype
        self.distribution = parts if shape else parts[0]

    def log_prob(self, actions: Tensor) -> Tensor:
        columns = torch.as_tensor(actions, device=self.parts[0].logits.device).reshape(-1, len(self.parts)).unbind(1)
        terms = [part.log_prob(x - start) for part, x, start in zip(self.parts, columns, self._starts, strict=True)]
        return torch.stack(terms).sum(0).to(self._dtype)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0).to(self._dtype)

    def mode(self) -> Tensor:
        return self._actions([part.logits.argmax(1) for part in self.parts])

    def quantile(self, uniform: Tensor) -> Tensor:
        sums = [part.probs.cumsum(1)[:, :-1] for part in self.parts]
        drawn = [(below <= uniform[:, [i]]).sum(1) for i, below in enumerate(sums)]
        # Rounding can leave the last sum below 1, and the last action may be masked.
        last = [(part.probs > 0).cumsum(1).argmax(1) for part in self.parts]
        return self._actions(list(map(torch.minimum, drawn, last)))

    def _actions(self, indices: list[Tensor]) -> Tensor:
        columns = [index + start for index, start in zip(indices, self._starts, strict=True)]
        return torch.stack(columns, 1).reshape(-1, *self._shape)


class MixedActions(ActionDistribution):
    """Independent parts of a Dict or a Tuple. Here an action is a row of their components, end to end."""

    def __init__(self, parts: list[ActionDistribution], widths: list[int]) -> None:
        self.parts, self._widths = parts, widths
        self.distribution = [part.distribution for part in parts]

    def log_prob(self, actions: Tensor) -> Tensor:
        pieces = torch.as_tensor(actions).reshape(-1, sum(self._widths)).split(self._widths, 1)
        return torch.stack([part.log_prob(piece) for part, piece in zip(self.parts, pieces, strict=True)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    def mean_log_prior(self) -> Any:
        return sum(part.mean_log_prior() for part in self.parts)

    def mode(self) -> Tensor:
        return self._row([part.mode() for part in self.parts])

    def quantile(self, uniform: Tensor) -> Tensor:
        pieces = uniform.split(self._widths, 1)
        return self._row([part.quantile(piece) for part, piece in zip(self.parts, pieces, strict=True)])

    def _row(self, pieces: list[Tensor]) -> Tensor:
        return torch.cat([x.reshape(-1, n).double() for x, n in zip(pieces, self._widths, strict=True)], 1)


class GatedActions(ActionDistribution):
    """
    ``rest`` with probability ``sigmoid(logit)``, and otherwise a draw from ``inner``. The first component's uniform
    draw serves the gate too. The entropy of ``inner`` counts as often as it acts, but does not pull on the gate, since
    a Gaussian's depends on the action's unit.

    :param is_countable: Whether ``inner`` gives ``rest`` a probability, and not a density.
    """

    def __init__(self, inner: ActionDistribution, logit: Tensor, rest: Tensor, is_countable: bool) -> None:
        self.inner, self.logit, self.rest, self.is_countable = inner, logit, rest, is_countable
        self.distribution = self

    def __getattr__(self, name: str) -> Any:
        """``distribution`` must keep the gate, and also have the parameters of the one behind it."""
        return getattr(self.__getattribute__("inner").distribution, name)

    def __getitem__(self, index: int) -> Any:
        return self.inner.distribution[index]

    def is_at_rest(self, actions: Tensor) -> Tensor:
        return (torch.as_tensor(actions).to(self.rest).reshape(-1, len(self.rest)) == self.rest).all(1)

    def log_prob(self, actions: Tensor) -> Tensor:
        inner, is_at_rest = self.inner.log_prob(actions), self.is_at_rest(actions) & (self.logit > -1e20)
        acting, resting = logsigmoid(-self.logit) + inner, logsigmoid(self.logit)
        resting = torch.logaddexp(resting, acting) if self.is_countable else resting
        return torch.where(is_at_rest, resting, acting).to(inner.dtype)

    def entropy(self) -> Tensor:
        inner, logit, acting = self.inner.entropy(), self.logit, (-self.logit).sigmoid()
        own = -logit.sigmoid() * logsigmoid(logit) - acting * logsigmoid(-logit)
        return (own + acting.detach() * inner).to(inner.dtype)

    def mean_log_prior(self) -> Any:
        chance = self.logit.sigmoid()
        return GATE_PRIOR * chance + (1 - chance).detach() * self.inner.mean_log_prior()

    def mode(self) -> Tensor:
        return self._resting(self.logit > 0, self.inner.mode())

    def quantile(self, uniform: Tensor) -> Tensor:
        chance = self.logit.detach().sigmoid()
        first = ((uniform[:, 0] - chance) / (1 - chance)).clamp(min=0)
        return self._resting(uniform[:, 0] < chance, self.inner.quantile(torch.column_stack([first, uniform[:, 1:]])))

    def _resting(self, rows: Tensor, actions: Tensor) -> Tensor:
        flat = actions.reshape(-1, len(self.rest))  # `len` of a batch would fix its size in an export.
        return torch.where(rows[:, None], self.rest.to(flat), flat).reshape(actions.shape)
