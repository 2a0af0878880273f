"""An estimator for following a sweep in a browser."""

import time
from pathlib import Path

from sklearn.tree import DecisionTreeRegressor

ALL_ROWS = 600
FOLDS = 3


class GatedTree(DecisionTreeRegressor):
    """A tree whose last fold waits for the file "last fold", and whose refit waits for "refit".

    A page shows a step only if it lasts until the next poll, so the test must decide when it ends.
    """

    def fit(self, X, y):
        with Path(f"fits of depth {self.max_depth}").open("ab") as tally:
            tally.write(b".")
            fits = tally.tell()
        if len(y) == ALL_ROWS:
            wait_for("refit")
        elif fits == FOLDS:
            wait_for("last fold")
        return super().fit(X, y)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.05)
