"""The ways that dates and times of day are written, and their value in days."""

import re
from typing import Any

import numpy as np
import pandas as pd

from throughput.errors import InputError

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}"
    r"|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(?:[T ,].*)?"
)
TIME = r"\d\d?:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?i: ?[ap]m)?"


def days(moments: Any) -> np.ndarray:
    """Return a Series of datetimes as days since 1970. One with no time zone is taken for UTC."""
    utc = pd.to_datetime(moments, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.asarray((utc - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def parse_dates(texts: Any, form: str) -> Any:
    """Return days since 1970, and NaN for the texts that are not in this form."""
    try:
        moments = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f'date_format: {error}; write one like "%d/%m/%Y"') from None
    return pd.Series(days(moments), texts.index)


def parse_times(texts: Any) -> Any:
    """Return texts that match TIME as fractions of a day."""
    parts = texts.str.lower().str.extract(r"(\d+):(\d+):?([\d.]+)? ?([ap])?")
    hours, minutes, seconds = (parts[at].astype(float).fillna(0) for at in range(3))
    hours = hours.where(parts[3].isna(), hours % 12 + 12 * parts[3].isin(["p"]))
    return (hours * 3600 + minutes * 60 + seconds) / 86400


def formats_of(example: str) -> list[str]:
    """Return every format that a text which matches DATE could be in."""
    if not (parts := re.fullmatch(r"(\d+)([-/.])\d+[-/.](\d+)(.*)", example)):
        return ["mixed"]  # The month has a name, so each text can be read by itself.
    first, mark, last, clock = parts.groups()
    hour = "%I" if re.search("(?i)[ap]m", clock) else "%H"
    for pattern, directive in (
        (r"([-+]\d\d:?\d\d|Z)$", "%z"),
        (r"UTC$", "%Z"),
        (r"\d+:\d+:\d+", f"{hour}:%M:%S"),
        (r"\d+:\d+", f"{hour}:%M"),
        (r"\.\d+", ".%f"),
        (r"(?i)[ap]m", "%p"),
    ):
        clock = re.sub(pattern, directive, clock, count=1)
    if len(first) == 4:
        orders = ["Ymd"]
    else:
        orders = ["dmY", "mdY"] if len(last) == 4 else ["dmy", "mdy", "ymd"]
    return [mark.join(f"%{field}" for field in order) + clock for order in orders]
