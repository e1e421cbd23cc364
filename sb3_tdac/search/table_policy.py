"""A model as a function of a table's own columns."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_tdac.fitting.tape import Input
from sb3_tdac.fitting.trees import Tree
from sb3_tdac.logs.layout import Layout
from sb3_tdac.stac import STAC

if TYPE_CHECKING:
    import pandas as pd


class TablePolicy:
    """:param masks: Those of ``observations``, which are some of the table's rows."""

    def __init__(self, model: STAC, layout: Layout, observations: np.ndarray, masks: np.ndarray | None) -> None:
        self.model, self.layout, self._tree, self._masks = model, layout, Tree.stump(), None
        if masks is not None:
            inputs = [Input(place) for place in range(observations.shape[1])]
            self._tree = Tree.grow(inputs, observations, np.unique(masks, axis=0, return_inverse=True)[1], 1)
            leaves = self._leaves(observations)
            shares = np.array([masks[leaves == leaf].mean(0) for leaf in range(self._tree.n_leaves)])
            self._masks = shares == shares.max(1, keepdims=True)

    def _leaves(self, observations: np.ndarray) -> np.ndarray:
        return self._tree.leaves(observations[:, [one.slot for one in self._tree.inputs]])

    def __call__(self, rows: "pd.DataFrame", action_masks: Any = None) -> Any:
        """
        :param action_masks: ``[row, action]``. By default, the actions that the table always allowed in such rows.
        :return: An array of labels or amounts, or a DataFrame if an action has several columns.
        """
        import pandas as pd  # It is slow to import.

        from sb3_tdac.logs.frames import from_frame

        if not isinstance(rows, pd.DataFrame):
            raise TypeError(f"The policy got a {type(rows).__name__}. Pass a DataFrame with the observation columns.")
        layout, observations = self.layout, from_frame(self.layout, rows)
        if action_masks is None and self._masks is not None:
            action_masks = self._masks[self._leaves(observations)]
        actions = self.model.predict(observations, deterministic=True, action_masks=action_masks)[0]
        if layout.action_labels:
            return np.array(layout.action_labels)[actions]
        return actions[:, 0] if actions.shape[1] == 1 else pd.DataFrame(actions, rows.index, layout.action_names)
