"""Gymnasium's Pendulum and CartPole, compiled. One seed and the same actions give the same trajectory as there."""

import math

import numpy as np
from gymnasium import spaces

from tdac_envs.compiled_env import CompiledEnv

_TOP_SPEED, _TOP_TORQUE, _SWING_SECONDS = 8.0, 2.0, 0.05

_GRAVITY, _PUSH, _CART_SECONDS = 9.8, 10.0, 0.02
_POLE_MASS, _MASS, _HALF_POLE = 0.1, 1.1, 0.5
_TRACK_END, _FALLEN = 2.4, 12 * 2 * math.pi / 360


class PendulumEnv(CompiledEnv):
    """
    Gymnasium's ``Pendulum-v1``. The state is the angle from upright and its speed, and the observation the angle's
    cosine and sine, and the speed. The action is a torque, clipped to [-2, 2].
    """

    def __init__(self, render_mode: str | None = None) -> None:
        high = np.array([1, 1, _TOP_SPEED], np.float32)
        both = spaces.Box(-high, high), spaces.Box(-_TOP_TORQUE, _TOP_TORQUE, (1,))
        super().__init__(_drop, _swing, *both, state_size=2, observe=_observe_tip, render_mode=render_mode)


def _drop(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    state[0] = rng.uniform(-math.pi, math.pi)
    state[1] = rng.uniform(-1.0, 1.0)


def _swing(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    angle, speed = state[0], state[1]
    # Gymnasium computes the torque's terms in the action's float32, and a swinging pendulum magnifies any difference.
    torque = np.float32(min(max(action[0], -_TOP_TORQUE), _TOP_TORQUE))
    effort, twist = np.float32(0.001) * (torque * torque), np.float32(3) * torque
    lean = (angle + math.pi) % (2 * math.pi) - math.pi
    state[1] = min(max(speed + (15 * math.sin(angle) + twist) * _SWING_SECONDS, -_TOP_SPEED), _TOP_SPEED)
    state[0] = angle + state[1] * _SWING_SECONDS
    return -(lean**2 + 0.1 * speed**2 + effort), False


def _observe_tip(state: np.ndarray, params: np.ndarray, out: np.ndarray) -> None:
    out[0], out[1], out[2] = math.cos(state[0]), math.sin(state[0]), state[1]


class CartPoleEnv(CompiledEnv):
    """
    Gymnasium's ``CartPole-v1``. The observation is the cart's place and speed, and the pole's angle and its speed.
    Action 0 pushes left and action 1 right. Each step pays 1, up to the one in which the pole leans more than 12
    degrees or the cart is more than 2.4 from the middle.
    """

    def __init__(self, render_mode: str | None = None) -> None:
        high = np.array([2 * _TRACK_END, np.inf, 2 * _FALLEN, np.inf], np.float32)
        super().__init__(_stand, _push, spaces.Box(-high, high), spaces.Discrete(2), render_mode=render_mode)


def _stand(state: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> None:
    for i in range(4):
        state[i] = rng.uniform(-0.05, 0.05)


def _push(state: np.ndarray, action: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
    place, speed, angle, spin = state[0], state[1], state[2], state[3]
    was_over = abs(place) > _TRACK_END or abs(angle) > _FALLEN
    cos, sin, moment = math.cos(angle), math.sin(angle), _POLE_MASS * _HALF_POLE
    drive = ((_PUSH if action[0] == 1 else -_PUSH) + moment * spin**2 * sin) / _MASS
    tipping = (_GRAVITY * sin - cos * drive) / (_HALF_POLE * (4 / 3 - _POLE_MASS * cos**2 / _MASS))
    state[0] = place + _CART_SECONDS * speed
    state[1] = speed + _CART_SECONDS * (drive - moment * tipping * cos / _MASS)
    state[2] = angle + _CART_SECONDS * spin
    state[3] = spin + _CART_SECONDS * tipping
    is_over = abs(state[0]) > _TRACK_END or abs(state[2]) > _FALLEN
    return 0.0 if was_over and is_over else 1.0, is_over
