"""An estimator for following a sweep in a browser."""

import time
from pathlib import Path

from sklearn.tree import DecisionTreeRegressor

ALL_ROWS = 600


class GatedRefit(DecisionTreeRegressor):
    """Each fit is slow enough to be seen, and that of all rows waits for the file "gate"."""

    def fit(self, X, y):
        time.sleep(0.2)
        while len(y) == ALL_ROWS and not Path("gate").exists():
            time.sleep(0.05)
        return super().fit(X, y)
