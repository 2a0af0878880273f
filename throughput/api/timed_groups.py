"""Has a measurement time the groups' own models, if its experiment's `[sweep]` has `by`.

`by` names the columns that divide the rows into groups, each of which gets its own model. A
measurement then times a sample of those groups, and not models of the whole table.
"""

from msgspec.structs import replace

from throughput.errors import InputError, located
from throughput.experiment.setup import ExperimentSetup
from throughput.machine.environment import restoring_environment
from throughput.records.layout import ONE_GPU, Variant


def with_its_groups(setup: ExperimentSetup) -> ExperimentSetup:
    """Return a set-up in which each timed model is one group's, if `[sweep]` has `by`.

    Any other set-up is returned as it is.
    """
    section = setup.experiment.sweep
    if not section or not section.key_columns:
        return setup

    from throughput.analysis.groups import numbers_to_train
    from throughput.data.dataset import Dataset
    from throughput.records.experiment import EstimatorSpec
    from throughput.search.callers.groups.sample import GroupSample
    from throughput.search.callers.sweeps.plan import plan_sweep

    # The sweep is planned only to read the data and divide it. The model is checked for the
    # baseline layout's device, which this machine need not have, as a cluster may do the timing.
    baseline = setup.experiment.measure.baseline
    with located(setup.source), restoring_environment():
        if setup.experiment.variants != (Variant(),):
            raise InputError(
                "grid: with by in [sweep], a model is one group's, so [[grid]] can't vary rows or "
                "params; remove those, or by"
            )
        plan = plan_sweep(setup, ONE_GPU if baseline.gpus else None, trains_here=False)

    data = plan.manifest.data
    groups = plan.manifest.groups
    assert plan.groups and data and groups
    # The trainer sizes its caches by this: a worker's share of the memory, with one on every CPU.
    plan.trainer.memory_limit_bytes = setup.machine.available_bytes // setup.machine.whole_cpus
    group_numbers = numbers_to_train(plan.groups.sizes, section, has_all_rows=False)
    sample = GroupSample(plan.groups, group_numbers)

    # A sweep of an estimator also trains a model of all rows, as a fallback. That is not timed.
    lacks_all_rows = section.fallback and isinstance(setup.experiment.workload, EstimatorSpec)
    groups = replace(groups, lacks_all_rows=lacks_all_rows)
    # The sample travels to the workers in the place of a dataset's features.
    return replace(setup, groups=groups, group_sample=Dataset(sample, None, data))
