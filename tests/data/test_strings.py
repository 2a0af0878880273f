import numpy as np
import pandas as pd
import pytest

from throughput.data.strings import with_equal_strings_merged

ROWS = 12_000


def words():
    return [f"level {row % 5}" for row in range(ROWS)]


@pytest.mark.parametrize("dtype", [object, "string[python]"])
def test_equal_strings_become_one_object_in_an_equal_frame(dtype):
    X = pd.DataFrame({"word": pd.Series(words(), dtype=dtype), "number": np.arange(ROWS)})
    X.loc[3, "word"] = None
    X.index = np.arange(ROWS)[::-1] // 2
    merged = with_equal_strings_merged(X)
    pd.testing.assert_frame_equal(merged, X, check_exact=True)
    assert len(set(map(id, merged["word"].tolist()))) == 6
    assert len(set(map(id, X["word"].tolist()))) == ROWS


def test_values_that_are_only_equal_keep_their_types():
    values = [*words(), 1, 1.0, True, None, np.nan, np.str_("level 1"), ["a list"]]
    X = pd.DataFrame({"mixed": pd.Series(values, dtype=object)})
    merged = with_equal_strings_merged(X)
    assert merged is not X
    assert list(map(type, merged["mixed"])) == list(map(type, values))


def test_a_frame_with_nothing_to_gain_is_not_copied():
    texts = pd.Series([f"text {row}" for row in range(ROWS)], dtype=object)
    X = pd.DataFrame({"text": texts, "same": pd.Series(["a"] * ROWS, dtype=object)})
    assert with_equal_strings_merged(X) is X
