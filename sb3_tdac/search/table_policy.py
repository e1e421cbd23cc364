"""A model as a function of a table's own columns."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_tdac.logs.layout import Layout
from sb3_tdac.stac import STAC

if TYPE_CHECKING:
    import pandas as pd


class TablePolicy:
    def __init__(self, model: STAC, layout: Layout) -> None:
        self.model, self.layout = model, layout

    def __call__(self, rows: "pd.DataFrame") -> Any:
        """An array of labels or amounts, or a DataFrame if an action has several columns."""
        import pandas as pd  # It is slow to import.

        from sb3_tdac.logs.frames import from_frame

        layout = self.layout
        actions = self.model.predict(from_frame(layout, rows), deterministic=True)[0]
        if layout.action_labels:
            return np.array(layout.action_labels)[actions]
        return actions[:, 0] if actions.shape[1] == 1 else pd.DataFrame(actions, rows.index, layout.action_names)
