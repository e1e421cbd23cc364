"""One generation of DynaPlex's deep controlled learning, on lost sales. It needs `pip install dynaplex`."""

import tempfile
import time
from types import SimpleNamespace
from typing import Any

import dynaplex as dp
import numpy as np
from dynaplex.modelling import DiscreteDist
from dynaplex.models import lost_sales

from scripts.tasks.catalog import TASKS


def run(samples: int, rollouts: int) -> tuple[float, float]:
    """Processor seconds, and the cost above the optimum. It starts from its own base-stock rule."""
    mdp = lost_sales.LostSalesMDP(39.0, 1.0, 4, DiscreteDist.poisson(5.0))
    sizes = {"n": samples, "m": rollouts, "h": 40, "network": dp.MLP(hidden=[64, 64])}
    with tempfile.TemporaryDirectory() as folder:
        start, options = lost_sales.BaseStockPolicy(mdp=mdp), {"root": folder, "verbose": False, "machine": "laptop"}
        learner, began = (
            dp.DCL(mdp, start, features=lost_sales.LostSalesFeaturizer, **sizes, **options),
            time.process_time(),
        )
        agent = learner.run(1)[-1]
        spent = time.process_time() - began

        def predict(stock: np.ndarray, **_: Any) -> tuple:
            room = np.maximum(mdp.max_system_inv - stock.sum(1, keepdims=True), 0)
            return np.asarray(agent.act({"v": stock}, np.arange(mdp.num_actions) <= room)), None

        solver = TASKS["lost-sales-p39-l4"].solver()
        return spent, solver.evaluate(SimpleNamespace(predict=predict)).value / solver.optimum() - 1


if __name__ == "__main__":
    for name, sizes in {"its default samples": (5000, 1000), "a twelfth of them": (2000, 200)}.items():
        print("| DynaPlex, with {} | {:.0f} | {:.2%} |".format(name, *run(*sizes)))
