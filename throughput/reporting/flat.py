"""A run's rows with one value in each cell, for a DataFrame or a CSV file."""

from typing import Any

from msgspec.structs import asdict

from throughput.analysis.results import Account, Latency, Row, Summary


def flat_rows(summary: Summary) -> list[dict[str, Any]]:
    best = {(each.id, str(each.variant)) for each in summary.best}
    return [_flat(row) | {"best": (row.id, str(row.variant)) in best} for row in summary.layouts]


def _flat(row: Row) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in asdict(row).items():
        if name.endswith(("_interval", "_range")):
            stem, ends = name.rsplit("_", 1)
            suffixes = ("low", "high") if ends == "interval" else ("min", "max")
            flat |= {f"{stem}_{end}": value and value[at] for at, end in enumerate(suffixes)}
        elif name in ("latency", "account"):
            fields = (Latency if name == "latency" else Account).__struct_fields__
            flat |= {f"{name}_{field}": getattr(value, field, None) for field in fields}
        elif name == "phases":
            flat |= {f"phase_{phase}": seconds for phase, seconds in value.items()}
        elif name not in ("telemetry", "controls", "cause"):
            flat[name] = str(value) if name == "variant" else value
    return flat
