"""Refuses to add trials to a run that was measured under other conditions.

A run's manifest records what it was begun with: `stored` is the run's, and `current` is the
resuming command's. The workload is what is trained, and a fingerprint is a hash. A sweep trains the
candidates that `[sweep]` lists or samples or, with `by` (its `key_columns`), a model for each group
of rows.
"""

import math
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from throughput.errors import InputError
from throughput.machine.environment import HARNESS_PACKAGES, OVERRULED_VARIABLES
from throughput.migrations import require_resumable
from throughput.records.experiment import DataSpec, Experiment, Range, SweepSection
from throughput.records.run import Manifest, SweepManifest

# What a resume must not change: for each topic, such as "machine", the values by their names.
_Facts = dict[str, dict[str, Any]]
# A message quotes a fact's old and new values only if together they are shorter than this.
_MAX_QUOTED_LENGTH = 80


def require_same(stored: Manifest, current: Manifest) -> None:
    """Refuse to resume a measurement if its machine, software, experiment or data changed."""
    _require_equal(_measuring_facts(stored), _measuring_facts(current))
    require_same_work(stored, current)


def require_same_work(stored: Manifest, current: Manifest) -> None:
    """Refuse to resume a run if its workload, code or data changed.

    This is all that is asked of a run that may go on at another layout or on other machines.
    """
    _require_equal(_work_facts(stored), _work_facts(current))


def require_same_models(
    stored: SweepManifest, current: SweepManifest, accept_code_change: bool
) -> None:
    """Refuse to resume a sweep whose new scores could not be ranked with its stored ones.

    They must all come from the same work, libraries and kind of device. With `accept_code_change`,
    the workload's code may have changed.
    """
    # Some older releases scored in another way.
    require_resumable(stored)

    # The code is left out of this check, since it has a message of its own.
    fingerprint = stored.about.workload_fingerprint
    require_same_work(stored.about, replace(current.about, workload_fingerprint=fingerprint))
    if fingerprint != current.about.workload_fingerprint and not accept_code_change:
        raise InputError(
            "can't resume, because the workload's code has changed; to keep the finished models "
            "all the same, add --accept-code-change, or start a new run with another --out"
        )

    # Which optional libraries are recorded depends on what the caller happens to have imported.
    in_both = stored.about.environment.packages.keys() & current.about.environment.packages.keys()
    # The harness, which is Dask and this package, runs between the models and changes no score.
    libraries = in_both - set(HARNESS_PACKAGES)
    _require_equal(_sweep_facts(stored.about, libraries), _sweep_facts(current.about, libraries))


def require_wider(stored: SweepSection, current: SweepSection) -> None:
    """Refuse to resume a sweep whose `[sweep]` has lost candidates or, with `by`, has changed.

    A candidate that was taken out would still be ranked, and might still win.
    """
    # Only `prune`, which drops losing candidates early, may change.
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
    """Return a `[sweep]` as it would be read back from a run's JSON."""
    return msgspec.json.decode(msgspec.json.encode(section), type=SweepSection)


def with_values_of(given: SweepSection, stored: Experiment) -> Experiment:
    """Return a stored experiment whose sweeps hold the parameter values of `given` themselves.

    The stored values have passed through JSON, which has no tuple and no infinity.
    """

    def restore_values(name: str, stored_values: list[Any] | Range) -> list[Any] | Range:
        if not isinstance(stored_values, list):
            return stored_values
        given_values = given.params[name]
        if not isinstance(given_values, list):
            return stored_values
        if msgspec.json.encode(stored_values) == msgspec.json.encode(given_values):
            return given_values

        # Of several values with the same JSON, the first is taken.
        by_json = {msgspec.json.encode(value): value for value in reversed(given_values)}
        return [by_json[msgspec.json.encode(value)] for value in stored_values]

    def restore_section(section: SweepSection) -> SweepSection:
        params = {name: restore_values(name, values) for name, values in section.params.items()}
        return replace(section, params=params)

    # These are what `[sweep]` was before each resume that widened it.
    narrower = tuple(restore_section(section) for section in stored.narrower_sweeps)
    latest = restore_section(stored.sweep or given)
    return replace(stored, sweep=latest, narrower_sweeps=narrower)


def _includes(wider: list[Any] | Range, values: list[Any] | Range) -> bool:
    """Whether a parameter's `wider` list or range has all of `values`, and is of the same kind."""
    if isinstance(wider, list) and isinstance(values, list):
        return set(map(msgspec.json.encode, values)) <= set(map(msgspec.json.encode, wider))
    if isinstance(wider, list) or isinstance(values, list):
        return False

    # A range has its two ends in one field, and None in the others.
    fields = zip(astuple(wider), astuple(values), strict=True)
    return all(
        outer and outer[0] <= inner[0] and inner[1] <= outer[1] for outer, inner in fields if inner
    )


def _scoring_settings(section: SweepSection | None) -> SweepSection | None:
    """Return a `[sweep]` without the keys that say only which candidates are trained."""
    if section is None:
        return None
    return replace(section, params={}, samples=None, models=None, prune=False)


def _require_equal(stored: _Facts, current: _Facts) -> None:
    """Refuse to resume if any fact has changed, and name the first that has."""
    # Both pass through JSON, as the stored values already have.
    before, now = msgspec.json.decode(msgspec.json.encode((stored, current)))
    for topic in before:
        for name in before[topic] | now[topic]:
            old = before[topic].get(name)
            new = now[topic].get(name)
            if old != new:
                is_short = len(f"{old}{new}") < _MAX_QUOTED_LENGTH
                change = f"was {old}, is {new}" if is_short else "differs"
                raise InputError(
                    f"can't resume, because the {topic} has changed ({name} {change}); "
                    "change it back, or start a new run with another --out"
                )


def _sweep_facts(manifest: Manifest, libraries: set[str]) -> _Facts:
    """Return what a sweep's scores depend on besides its work, with these libraries' versions."""
    experiment = manifest.experiment
    data = experiment.data or DataSpec()
    return {
        "experiment": {"[sweep]": _scoring_settings(experiment.sweep)},
        "software": {name: manifest.environment.packages[name] for name in libraries},
        "layout": {"the device": "GPU" if experiment.cells[0].layout.gpus else "CPU"},
        "data": {"categorical": data.categorical, "positive": data.positive},
    }


def _work_facts(manifest: Manifest) -> _Facts:
    """Return what decides a run's work: its workload, that workload's code, and its data."""
    return {
        "experiment": {
            "[workload]": manifest.experiment.workload,
            "the workload's code": manifest.workload_fingerprint,
        },
        "data": {"its fingerprint": manifest.data and manifest.data.fingerprint},
    }


def _measuring_facts(manifest: Manifest) -> _Facts:
    """Return what a run's timings depend on besides its work."""
    machine = manifest.machine
    experiment = manifest.experiment
    software = manifest.environment
    # A layout overrules variables such as OMP_NUM_THREADS, so their inherited values don't count.
    variables = {
        name: value for name, value in software.variables.items() if name not in OVERRULED_VARIABLES
    }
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
        "software": {"Python": software.python} | software.packages | variables,
    }
