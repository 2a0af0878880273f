"""scikit-learn's own checks of an estimator, on `PerGroup`. Each of their arrays is given a key."""

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

from throughput import PerGroup

_HAS_A_KEY = "the key is one more column than the check has given"
_NAMES_GROUPS = "the error names the groups that failed, and then has the estimator's own"
EXCEPTIONS = {
    "check_n_features_in": _HAS_A_KEY,
    "check_n_features_in_after_fitting": _HAS_A_KEY,
    "check_classifiers_train": "columns that training did not have are ignored, and are no error",
    "check_dtype_object": "a group that can't be fitted is a warning, and the others go on",
    "check_estimators_nan_inf": "a group that can't be fitted is a warning, and the others go on",
    "check_estimators_empty_data_messages": _NAMES_GROUPS,
    "check_requires_y_none": _NAMES_GROUPS,
    "check_fit2d_predict1d": "it asks for a DataFrame, and not for the array to be reshaped",
}


def with_key(X):
    """A row's group follows from its first value, so it is the same whichever rows come with it."""
    if sparse.issparse(X) or np.ndim(np.asarray(X)) != 2:
        return X
    frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(np.asarray(X)).add_prefix("x")
    first = frame.iloc[:, :1].apply(pd.to_numeric, errors="coerce").sum(axis=1)
    return frame.assign(key=np.real(first) > 0.5)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [PerGroup(Ridge(), "key"), PerGroup(LogisticRegression(), "key")],
    expected_failed_checks=lambda estimator: EXCEPTIONS,
)
def test_scikit_learns_check(estimator, check, monkeypatch):
    monkeypatch.setattr("throughput.api.per_group.as_pandas", with_key)
    with joblib.parallel_config(backend="sequential"):
        check(estimator)
