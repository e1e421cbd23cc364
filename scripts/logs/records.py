"""
Free-run error of `fit_simulator` on two real records, beside a plain ARX model.

    python -m scripts.logs.records FOLDER

The folder holds `tclab_two_heaters.txt` and `tanque.csv`; docs/benchmarks-logs.md says where they are published.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_tdac import Transitions, fit_simulator

N_LAGS, N_RUNS = 10, 100


def read(folder: Path) -> dict[str, tuple[pd.DataFrame, pd.DataFrame, int]]:
    """The rows to fit, the rows to run on, and how many of the latter are given. Readings are y..., actions u..."""
    heaters = pd.read_csv(folder / "tclab_two_heaters.txt").iloc[:, 1:5].set_axis(["u1", "u2", "y1", "y2"], axis=1)
    tanks = pd.read_csv(folder / "tanque.csv")
    fitted, scored = (tanks[[f"u{part}", f"y{part}"]].set_axis(["u", "y"], axis=1) for part in ("Est", "Val"))
    return {"heaters": (heaters[:450], heaters, 450), "tanks": (fitted, scored, N_LAGS)}


def as_log(table: pd.DataFrame) -> Transitions:
    readings, actions = (list(table.filter(like=letter)) for letter in "yu")
    return Transitions.from_dataframe(table.assign(reward=0), readings, actions, "reward", action_type="amount")


def ours(simulator, scored: pd.DataFrame, n_given: int) -> np.ndarray:
    """The mean of many runs, since each has its own noise."""
    given, actions = as_log(scored[:n_given]), scored.filter(like="u").to_numpy()[n_given - 1 : -1]
    runs = []
    for seed in range(N_RUNS):
        simulator.reset(seed=seed, options={"after": given})
        runs.append([simulator.step(action)[0] for action in actions])
    return np.mean(runs, axis=0)


def arx(fitted: pd.DataFrame, scored: pd.DataFrame, n_given: int) -> np.ndarray:
    def inputs(table: np.ndarray, row: int) -> np.ndarray:
        return np.append(1, table[row - N_LAGS : row])

    is_reading, known, run = fitted.columns.str.startswith("y"), fitted.to_numpy(), scored.to_numpy(copy=True)
    x = [inputs(known, row) for row in range(N_LAGS, len(known))]
    weights = np.linalg.lstsq(x, known[N_LAGS:, is_reading])[0]
    for row in range(n_given, len(run)):
        run[row, is_reading] = inputs(run, row) @ weights
    return run[n_given:, is_reading]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=8)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # They are listed below.
    for name, (fitted, scored, n_given) in read(arguments.folder).items():
        truth = scored.filter(like="y").to_numpy()[n_given:]
        print(f"{name}: ARX {np.sqrt(np.mean((arx(fitted, scored, n_given) - truth) ** 2)):.2f}")
        for seed in range(arguments.seeds):
            began = time.process_time()
            simulator = fit_simulator(as_log(fitted), seed=seed)
            seconds = time.process_time() - began
            error = np.sqrt(np.mean((ours(simulator, scored, n_given) - truth) ** 2))
            kinds = [warning.kind for warning in simulator.warnings]
            print(f"  seed {seed}: {error:.2f}, fitted in {seconds:.1f} s, warnings {kinds}", flush=True)


if __name__ == "__main__":
    main()
