"""Refuses to add trials to a run that was measured under other conditions."""

import math
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from throughput.errors import InputError
from throughput.machine.environment import HARNESS_PACKAGES, OVERRULED_VARIABLES
from throughput.migrations import require_resumable
from throughput.records.experiment import DataSpec, Experiment, Range, SweepSection
from throughput.records.run import Manifest, SweepManifest


def require_same(stored: Manifest, current: Manifest) -> None:
    _require_equal(_conditions(stored), _conditions(current))
    require_same_work(stored, current)


def require_same_work(stored: Manifest, current: Manifest) -> None:
    """For a run that may go on at another layout or on other machines."""
    _require_equal(_work(stored), _work(current))


def require_same_models(stored: SweepManifest, current: SweepManifest, any_code: bool) -> None:
    """For a sweep, whose scores must all come from the same libraries and kind of device."""
    require_resumable(stored)

    # Which optional libraries are recorded depends on what the caller happens to have imported.
    in_both = stored.about.environment.packages.keys() & current.about.environment.packages.keys()

    def conditions(manifest: Manifest) -> dict[str, dict[str, Any]]:
        packages, data = manifest.environment.packages, manifest.experiment.data or DataSpec()
        return {
            "experiment": {"[sweep]": _how_judged(manifest.experiment.sweep)},
            "software": {name: packages[name] for name in in_both - {*HARNESS_PACKAGES}},
            "layout": {"the device": "GPU" if manifest.experiment.cells[0].layout.gpus else "CPU"},
            "data": {"categorical": data.categorical, "positive": data.positive},
        }

    fingerprint = stored.about.workload_fingerprint
    require_same_work(stored.about, replace(current.about, workload_fingerprint=fingerprint))
    if fingerprint != current.about.workload_fingerprint and not any_code:
        raise InputError(
            "can't resume, because the workload's code has changed; to keep the finished models "
            "all the same, add --accept-code-change, or start a new run with another --out"
        )
    _require_equal(conditions(stored.about), conditions(current.about))


def require_wider(stored: SweepSection, current: SweepSection) -> None:
    """A candidate that was taken out would still be ranked, and might still win."""
    if stored.key_columns and replace(as_stored(current), prune=stored.prune) != stored:
        raise InputError(
            "can't resume, because the experiment has changed (with by, [sweep] must stay as it "
            "was); change it back, or start a new run with another --out"
        )
    is_wider = (
        stored.params.keys() == current.params.keys()
        and all(_includes(current.params[name], values) for name, values in stored.params.items())
        and (current.samples or math.inf) >= (stored.samples or math.inf)
        and (current.models or 0) >= (stored.models or 0)
        and bool(current.models) == bool(stored.models)
    )
    if not is_wider:
        raise InputError(
            "can't resume, because the experiment has changed ([sweep] may gain values, samples or "
            "models, and nothing else); change it back, or start a new run with another --out"
        )


def as_stored(section: SweepSection) -> SweepSection:
    return msgspec.json.decode(msgspec.json.encode(section), type=SweepSection)


def with_values_of(given: SweepSection, stored: Experiment) -> Experiment:
    """Give a stored sweep its values back as they were given. JSON has no tuple and no infinity."""

    def restored(name: str, values: list[Any] | Range) -> list[Any] | Range:
        if not isinstance(values, list) or not isinstance(own := given.params[name], list):
            return values
        if msgspec.json.encode(values) == msgspec.json.encode(own):
            return own
        by_text = {msgspec.json.encode(value): value for value in reversed(own)}
        return [by_text[msgspec.json.encode(value)] for value in values]

    *narrower, last = (
        replace(own, params={name: restored(name, values) for name, values in own.params.items()})
        for own in (*stored.narrower_sweeps, stored.sweep or given)
    )
    return replace(stored, sweep=last, narrower_sweeps=tuple(narrower))


def _includes(wider: list[Any] | Range, values: list[Any] | Range) -> bool:
    if isinstance(wider, list) and isinstance(values, list):
        return set(map(msgspec.json.encode, values)) <= set(map(msgspec.json.encode, wider))
    if isinstance(wider, list) or isinstance(values, list):
        return False
    pairs = zip(astuple(wider), astuple(values), strict=True)
    return all(outer and outer[0] <= own[0] and own[1] <= outer[1] for outer, own in pairs if own)


def _how_judged(section: SweepSection | None) -> SweepSection | None:
    """Leave out what says only which candidates are trained."""
    return section and replace(section, params={}, samples=None, models=None, prune=False)


def _require_equal(*conditions: dict[str, dict[str, Any]]) -> None:
    """Compare facts by topic. They pass through JSON, as the stored ones already have."""
    before, now = msgspec.json.decode(msgspec.json.encode(conditions))
    for topic, facts in before.items():
        for name in facts | now[topic]:
            if (old := facts.get(name)) != (new := now[topic].get(name)):
                change = f"was {old}, is {new}" if len(f"{old}{new}") < 80 else "differs"
                raise InputError(
                    f"can't resume, because the {topic} has changed ({name} {change}); "
                    "change it back, or start a new run with another --out"
                )


def _work(manifest: Manifest) -> dict[str, dict[str, Any]]:
    return {
        "experiment": {
            "[workload]": manifest.experiment.workload,
            "the workload's code": manifest.workload_fingerprint,
        },
        "data": {"its fingerprint": manifest.data and manifest.data.fingerprint},
    }


def _conditions(manifest: Manifest) -> dict[str, dict[str, Any]]:
    machine, software, experiment = manifest.machine, manifest.environment, manifest.experiment
    variables = software.variables.items()
    return {
        "machine": {
            "the CPU model": machine.model,
            "the list of CPUs": machine.cpu_ids,
            "the topology": machine.cpus,
            "the CPU quota": machine.quota_cpus,
            # A VM's total moves by a few pages from one boot to the next.
            "the memory in GB": round(machine.memory_bytes / 1e9),
            "the list of GPUs": [card.uuid for card in machine.gpus.cards],
        },
        "experiment": {
            "[data]": experiment.data,
            "[sweep]": manifest.groups and manifest.groups.sweep,
            # These decide only which trials are made, and a run keeps those that it began with.
            "[measure]": replace(
                experiment.measure,
                precision=0,
                bandwidth=False,
                shortens_windows=False,
                has_current_rule=False,
            ),
            "[[grid]]": (experiment.variants, experiment.cells),
            "the budget": manifest.budget_seconds,
        },
        "software": {"Python": software.python}
        | software.packages
        | {name: value for name, value in variables if name not in OVERRULED_VARIABLES},
    }
