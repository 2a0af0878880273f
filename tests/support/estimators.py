"""Four ways for an estimator to take its threads, behind one name so that they share a run."""

from functools import partial

import numpy as np
from lightgbm import LGBMClassifier
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer


class OneOf(BaseEstimator):
    """Each part is a parameter, so it is given its `n_jobs` as a Pipeline's step would be."""

    def __init__(self, chosen, joblib, openmp, blas, lightgbm):
        self.chosen = chosen
        self.joblib, self.openmp, self.blas, self.lightgbm = joblib, openmp, blas, lightgbm

    def fit(self, X, y):
        getattr(self, self.chosen).fit(X, y)
        return self


def one_of_four():
    widen = FunctionTransformer(partial(np.tile, reps=50))  # So that the product takes the time.
    return OneOf(
        chosen="joblib",
        joblib=RandomForestClassifier(n_estimators=8),
        openmp=HistGradientBoostingClassifier(max_iter=20),
        blas=make_pipeline(widen, KernelRidge()),
        lightgbm=LGBMClassifier(n_estimators=20, verbose=-1),
    )
