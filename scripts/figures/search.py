"""The picture of a search on lost sales."""

import argparse
from pathlib import Path

import numpy as np

from sb3_tdac import find_policy


def todays_rule(stock: np.ndarray) -> float:
    """The best rule that orders up to a level."""
    return min(max(16 - stock.sum(), 0), 15)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/figures"), help="folder for the picture")
    args = parser.parse_args()
    found = find_policy("tdac/LostSales-v0", baseline=todays_rule, seconds=20)
    print(found)
    found.plot(args.out / "search.png", names=["units in stock", "units on the way", "units ordered"])
