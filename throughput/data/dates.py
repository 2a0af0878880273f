"""The ways that dates and times of day are written, and their value in days."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from throughput.errors import InputError

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(?:[T ,] ?(.*))?"
)
TIME = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?i: ?([ap])m)?")


def days(moments: Any) -> np.ndarray:
    """Return a Series of durations as days, or of datetimes as days since 1970, in UTC."""
    if moments.dtype.kind == "m":
        return np.asarray(moments / pd.Timedelta(days=1))
    utc = pd.to_datetime(moments, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.asarray((utc - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def parse_dates(texts: Sequence[str], form: str) -> dict[str, float]:
    """Return the days of each date in this form, which any time of day may follow."""
    # pandas would read UTC+2 as POSIX does, which is two hours behind.
    cells = pd.Series(texts, dtype=object).str.replace(r"(UTC|GMT)(?=[-+])", "", regex=True)
    try:
        moments = pd.to_datetime(cells, format=form, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f'date_format: {error}; write one like "%d/%m/%Y"') from None
    if np.isnan(values := days(moments)).any():
        parts = cells.str.extract(f"^{DATE.pattern}$")
        dates = pd.to_datetime(parts[0], format=form, errors="coerce", utc=True)
        clocks = "1970-01-01 " + parts[1].fillna("00:00")
        times = pd.to_datetime(clocks, format="mixed", errors="coerce", utc=True)
        values = np.where(np.isnan(values), days(dates) + days(times), values)
    return {text: day for text, day in zip(texts, values, strict=True) if not np.isnan(day)}


def guess_formats(texts: Sequence[str]) -> list[str]:
    """Return each format that dates could be in. There is none for a year of two digits."""
    if all(re.match(rf"(\d\d?[- ]{_MONTH}|{_MONTH} \d\d?,?)[- ]\d{{4}}", text) for text in texts):
        return ["mixed"]  # A month's name leaves no doubt.
    date = DATE.sub(r"\1", texts[0], count=1)
    with warnings.catch_warnings(action="ignore"):  # It warns when only one order is possible.
        guesses = [guess_datetime_format(date, dayfirst) for dayfirst in (True, False)]
    return [form for form in dict.fromkeys(guesses) if form and not re.match("%Y.%d", form)]


def time_of_day(time: re.Match[str]) -> float:
    """Return a match of TIME as a fraction of a day."""
    hours, minutes, seconds = (float(part or 0) for part in time.groups()[:3])
    if half := time[4]:
        hours = hours % 12 + 12 * (half.lower() == "p")
    return (hours * 3600 + minutes * 60 + seconds) / 86400
