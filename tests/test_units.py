import pytest

from throughput import units
from throughput.errors import InputError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(90, 90), ("1.5", 1.5), ("250ms", 0.25), (" 2 Min ", 120), ("1h30m", 5400), (".5d", 43_200)],
)
def test_durations_are_read(text, seconds):
    assert units.parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-1s", "nan", "inf", "1,5s", "2 weeks", "1h30", True])
def test_a_bad_duration_is_refused_with_an_example(text):
    with pytest.raises(InputError, match=r'not a duration.*"90s"'):
        units.parse_seconds(text)


@pytest.mark.parametrize(
    ("text", "count"),
    [("64MiB", 2**26), ("2 GB", 2 * 10**9), ("1.5kib", 1536), (4096, 4096), ("0.1", 1)],
)
def test_sizes_are_read(text, count):
    assert units.parse_bytes(text) == count


@pytest.mark.parametrize("text", ["64M", "0B", "big"])
def test_a_bad_size_is_refused_with_an_example(text):
    with pytest.raises(InputError, match=r'not a size.*"64MiB"'):
        units.parse_bytes(text)


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (units.figure, 0, "0.00"),
        (units.figure, 0.000012345, "0.0000123"),
        (units.figure, 9.996, "10.0"),
        (units.figure, -1.5, "-1.50"),
        (units.figure, 12345.6, "12,346"),
        (units.duration, 0.0123, "12 ms"),
        (units.duration, 1.5, "1.5 s"),
        (units.duration, 600, "10 min"),
        (units.duration, 9000, "2.5 h"),
        (units.size, 999, "999 B"),
        (units.size, 510_000_000, "510 MB"),
        (units.size, 1.54e9, "1.5 GB"),
        (units.binary_size, 2**19, "512 KiB"),
        (units.binary_size, 1.25 * 2**20, "1.25 MiB"),
        (units.ranges, [8, 0, 1, 2, 3, 10, 11], "0-3,8,10-11"),
        (units.ranges, [], ""),
    ],
)
def test_values_are_written(write, value, text):
    assert write(value) == text


def test_nouns_agree_with_their_count():
    counts = [(1, "worker"), (0, "worker"), (2, "process"), (1.5, "CPU"), (5000, "model")]
    written = [units.plural(*pair) for pair in counts]
    assert written == ["1 worker", "0 workers", "2 processes", "1.5 CPUs", "5,000 models"]
