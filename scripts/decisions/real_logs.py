"""
Public data for the benchmarks of `evaluate_policies`. It is read from packages, none of whose code is run:

    pip install --no-deps --ignore-requires-python icu-sepsis causaldata obp
"""

import importlib.util
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_tdac import Transitions


def folder(package):
    if (found := importlib.util.find_spec(package)) is None:
        raise SystemExit(f"{package} is not installed.{__doc__}")
    return Path(found.origin).parent


class Sepsis:
    """
    ICU-Sepsis (Choudhary, Gupta and Thomas, 2024), a table of 713 states and 25 treatments that was estimated from the
    MIMIC-III records. A log follows its clinicians, shows 47 measurements of each state, and pays 1 for survival.
    """

    gamma, N_LIVE, SURVIVED = 0.999, 713, 714
    COLUMNS = tuple(f"x{i}" for i in range(47))

    @staticmethod
    @cache
    def _tables():
        stored = np.load(folder("icu_sepsis") / "envs/assets/dynamics.npz")
        return [stored[name][: Sepsis.N_LIVE] for name in ("tx_mat", "d_0", "expert_policy", "state_cluster_centers")]

    def _values(self, table):
        moves = np.einsum("sa,sat->st", table, self._tables()[0])
        return np.linalg.solve(np.eye(self.N_LIVE) - self.gamma * moves[:, : self.N_LIVE], moves[:, self.SURVIVED])

    def _best(self, allowed):
        """By policy iteration."""
        moves, _, table, _ = self._tables()
        for _ in range(12):
            worth = moves[..., self.SURVIVED] + self.gamma * moves[..., : self.N_LIVE] @ self._values(table)
            table = np.eye(25)[np.where(allowed, worth, -1).argmax(axis=1)]
        return table

    @cached_property
    def targets(self):
        """A common action is one that clinicians choose in a tenth of a state's cases, or else their favourite."""
        habits = self._tables()[2]
        return {
            "best common action": self._best(habits >= habits.max(axis=1, keepdims=True).clip(max=0.1)),
            "optimal": self._best(True),
        }

    def policies(self):
        """A candidate sees only the measurements, so it finds the state again from a weighted sum of them."""
        mix = np.arange(1.0, 48)
        sums = pd.Series(self._tables()[3] @ mix).sort_values()

        def function(actions):
            return lambda rows: actions[sums.index[pd.Index(sums).get_indexer(rows.to_numpy() @ mix, "nearest")]]

        return {name: function(table.argmax(axis=1)) for name, table in self.targets.items()}

    def truth(self, gamma):
        _, start, habits, _ = self._tables()
        return {
            name: start @ self._values(table) / start.sum() for name, table in {None: habits, **self.targets}.items()
        }

    def table(self, n_patients, seed):
        (moves, start, habits, centres), generator, days = self._tables(), np.random.default_rng(seed), []

        def draw(chances):
            sums = chances.cumsum(axis=1)
            return (sums < generator.random((len(sums), 1)) * sums[:, -1:]).sum(axis=1)

        patients, states = np.arange(n_patients), generator.choice(self.N_LIVE, n_patients, p=start / start.sum())
        while len(patients):
            actions = draw(habits[states])
            later = draw(moves[states, actions])
            day = {"patient": patients, "day": len(days), "state": states, "action": actions}
            ended = later >= self.N_LIVE
            days.append(
                pd.DataFrame(day | {"p": habits[states, actions], "lived": later == self.SURVIVED, "end": ended})
            )
            patients, states = patients[~ended], later[~ended]
        table = pd.concat(days, ignore_index=True)
        return table.join(pd.DataFrame(centres[table.state], columns=self.COLUMNS))

    def weighted(self, n_patients, seed):
        table = self.table(n_patients, seed)
        ratios = {name: own[table.state, table.action] / table.p for name, own in self.targets.items()}
        return table.patient, table.lived, table.end, ratios

    def log(self, n_patients, seed):
        roles = {"episode": "patient", "time": "day", "terminated": "end", "propensity": "p"}
        return Transitions.from_dataframe(self.table(n_patients, seed), self.COLUMNS, "action", "lived", **roles)


def nsw():
    """The National Supported Work experiment (LaLonde, 1986; the sample of Dehejia and Wahba, 1999)."""
    table = pd.read_stata(folder("causaldata") / "nsw_mixtape/nsw_mixtape.dta")
    return table, ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"], "treat", "re78", None


def hiv_results():
    """Did people in Malawi fetch their test results, if offered any money (Thornton, 2008)? Clusters are villages."""
    table = pd.read_stata(folder("causaldata") / "thornton_hiv/thornton_hiv.dta").dropna()
    return table, ["distvct", "age", "hiv2004"], "any", "got", "villnum"


def legislators():
    """Did US state legislators answer an email, if it came from outside their district (Broockman, 2013)?"""
    table = pd.read_csv(folder("causaldata") / "black_politicians/black_politicians.csv")
    return table, [name for name in table if name not in ("treat_out", "responded")], "treat_out", "responded", None


def open_bandit(logger, campaign):
    """A sample of ZOZOTOWN's Open Bandit Dataset (Saito et al., 2021). `logger` is "bts", for Thompson, or "random"."""
    table = pd.read_csv(folder("obp") / f"dataset/obd/{logger}/{campaign}/{campaign}.csv")
    return table, ["position", *(f"user_feature_{i}" for i in range(4))]
