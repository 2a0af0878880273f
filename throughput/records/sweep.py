"""What a sweep stores."""

from msgspec import Struct

from throughput.records.manifest import Manifest


class SweepManifest(Struct, frozen=True, tag_field="kind", tag="sweep"):
    """`about` is as for a measurement. Its experiment's `sweep` section defines the candidates."""

    format: int
    about: Manifest


class Fitted(Struct, frozen=True, tag=True, omit_defaults=True):
    """One model: a candidate on one fold.

    `results` has scikit-learn's names, such as `test_score` and `fit_time`, and None for NaN.
    """

    candidate: int
    fold: int
    seconds: float
    results: dict[str, float | None] = {}
    error: str | None = None
    # What a function returned, in the run's folder.
    result_file: str | None = None


class Sitting(Struct, frozen=True, tag=True):
    """The end of one command's work on a sweep, and what it had forecast after a tenth of it."""

    layout: str
    seconds: float
    forecast_seconds: float | None
    model_file: str | None = None
    warnings: tuple[str, ...] = ()
    hosts: int = 1
