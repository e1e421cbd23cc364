"""What one step of TDAC costs, and how near its matrix products come to the library's."""

from collections.abc import Iterator

import numpy as np
from numba import njit
from numpy import ndarray
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_tdac import TDAC
from sb3_tdac.kernels.minibatch import tiles
from sb3_tdac.kernels.tiles import TILE, add_product
from scripts.speed.timing import Line, Options, digits, faster, in_turn

LARGE = 1024  # the side of the matrices that sgemm gets


def tdac_step(options: Options) -> Iterator[Line]:
    """Each has filled its buffer far enough for its batch to have its last size."""

    def going_on(model: TDAC | SAC, n_first: int) -> object:
        model.learn(options.amount(n_first))
        return lambda n_steps: model.learn(n_steps, reset_num_timesteps=False)

    times = in_turn(
        options,
        one=(going_on(TDAC("MlpPolicy", "Pendulum-v1", seed=0), 16_000), 4000),
        eight=(going_on(TDAC("MlpPolicy", make_vec_env("Pendulum-v1", 8), seed=0), 16_000), 4000),
        sac=(going_on(SAC("MlpPolicy", "Pendulum-v1", seed=0, device="cpu"), 100), 100),
    )
    ours, sac = times["one"], times["sac"]
    yield "A step of `learn` on Gymnasium's Pendulum", f"{ours}", f"SAC: {sac}", faster(ours, sac)
    yield "A transition with 8 such environments", f"{times['eight']}", "", ""


@njit
def _products(out: ndarray, weights: ndarray, tile: ndarray, n: int) -> None:
    for _ in range(n):
        add_product(out, TILE, weights, (len(tile), 1), (len(out), len(tile)), tile)


def products(options: Options) -> Iterator[Line]:
    large = np.ones((LARGE, LARGE), np.float32)
    for width in 32, 64, 128:
        arrays = tiles(width), np.full(width * width, 1e-3, np.float32), tiles(width) + np.float32(1)
        times = in_turn(
            options,
            ours=(lambda n, arrays=arrays: _products(*arrays, n), 200_000_000 // width**2),
            sgemm=(lambda n: [large @ large for _ in range(n)], 5),
        )
        ours = 2e-9 * width * width * TILE / times["ours"].median
        theirs = 2e-9 * LARGE**3 / times["sgemm"].median
        work = f"A layer of {width} by {width} on {TILE} samples"
        yield work, f"{digits(ours)} GFLOP/s", f"sgemm: {digits(theirs)} GFLOP/s", f"{ours / theirs:.0%}"
