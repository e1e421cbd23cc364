"""The block update in torch: the reference, for any rule, network and device."""

import numpy as np
import torch
from torch import Tensor

from sb3_tdac.core.record import Steps
from sb3_tdac.core.state import LearnerState
from sb3_tdac.core.step_rules import apply_optimizer, apply_step, is_safe, project
from sb3_tdac.tdc.engine import Block, Engine, Settings
from sb3_tdac.tdc.parts import Parts
from sb3_tdac.tdc.step import Rule, Step, Weights, follow


class TorchEngine(Engine):
    """Applies a rule's two directions: ``theta += step(G)`` and ``omega = project(omega + step(U))``."""

    backend = "torch"

    def __init__(
        self, parts: Parts, state: LearnerState, sums: np.ndarray, rule: Rule, optimizer: torch.optim.Optimizer | None
    ) -> None:
        super().__init__(parts, state, sums)
        self.rule, self.optimizer, self.weights = rule, optimizer, Weights.of(parts, self.aux)

    @torch.enable_grad()
    def update(self, block: Block, steps: Steps, settings: Settings) -> int:
        normalizer, omega = self.parts.normalizer, self.weights.omega.vector
        for i in range(len(settings.rates)):
            row = settings.first + i
            normalizer.observe(torch.as_tensor(block.observations[row : row + 1], device=omega.device))
            reward = normalizer.admit(float(block.rewards[row])) / float(normalizer.scale)
            step = Step(self.weights, block, steps, row, reward)
            direction, aux_direction = follow(self.rule, step, self.weights)
            if not self._move(
                direction, torch.zeros_like(omega) if aux_direction is None else aux_direction, settings, i
            ):
                return i
            td_error = step.td_error * float(normalizer.scale)
            self.sums += [1, td_error * td_error, float(direction.norm()), float(omega.norm())]
        return len(settings.rates)

    def _move(self, direction: Tensor, aux_direction: Tensor, settings: Settings, i: int) -> bool:
        theta, omega = self.weights.theta, self.weights.omega
        moves = (theta, direction, settings.rates[i]), (omega, aux_direction, settings.aux_rates[i])
        if not all(is_safe(float(vector.norm()), rate) for _, vector, rate in moves):
            return False
        if self.optimizer is None:
            for (flat, vector, rate), squares in zip(moves, self.squares, strict=True):
                apply_step(
                    settings.step_rule, flat.vector, squares, vector * flat.trainable, rate, settings.n_updates + i
                )
        elif not apply_optimizer(self.optimizer, *moves):
            return False
        project(omega, 0.0, settings.radius)
        return True
