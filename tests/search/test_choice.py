"""`choose_backend`, as a table."""

import pytest
from msgspec.structs import replace
from support.machines import machine

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.search.engine.choice import Devices, Needs, choose_backend

MACHINE = machine(16, gpus=2)
USUAL = Needs(
    tasks=100, data_bytes=10**7, is_library_code=True, is_stateless=True, shares_work=True
)
GIVEN = Layout(4, 2)
ON_GPU = Devices(frozenset({"gpu"}))
STREAMED = ON_GPU._replace(can_use_streams=True)
ONE_CARD = STREAMED._replace(has_own_card=True)
EIGHT_STREAMS = "1x2@1gpu,streams=8,pin=false"
NO_FORK = {"fork_hazard": "a thread is running"}
BOOSTED_FOLDS = {"tasks": 5, "runs_on_threads": True, "scales_with_threads": True}


@pytest.mark.parametrize(
    ("changes", "backend", "layout"),
    [
        ({}, "forked", "16x1,pin=false"),
        ({"tasks": 5}, "forked", "5x3,pin=false"),
        ({"max_cpus": 4}, "forked", "4x1,pin=false"),
        ({"pins_workers": True}, "forked", "16x1"),
        ({"layout": GIVEN}, "forked", "4x2"),
        ({"layout": GIVEN, "max_cpus": 1, "joblib_jobs": 4}, "forked", "4x2"),
        (NO_FORK, "fresh", "16x1,pin=false"),
        ({"layout": Layout.parse("2x2,OMP_PLACES=cores")}, "fresh", "2x2,OMP_PLACES=cores"),
        ({"tasks": 1}, "caller", "1x16,pin=false"),
        ({"tasks": 1, "needs_workers": True}, "forked", "1x16,pin=false"),
        ({"max_cpus": 1}, "caller", None),
        ({"stays_in_caller": True}, "caller", None),
        ({"joblib_jobs": 1}, "caller", None),
        ({"joblib_jobs": 4}, "caller", None),
        ({"joblib_jobs": 4, "is_plain": True}, "joblib", "4x1,pin=false"),
        ({"max_cpus": 1, "is_plain": True}, "caller", None),
        ({"max_cpus": 1, "is_plain": True, "shares_work": False}, "joblib", "1x1,pin=false"),
        ({"caller_only_reason": "a lock", "layout": GIVEN}, "caller", None),
        ({"fork_only_reason": "a DMatrix"}, "forked", "16x1,pin=false"),
        ({"fork_only_reason": "a DMatrix"} | NO_FORK, "caller", None),
        ({"devices": ON_GPU}, "fresh", "2x8@2gpu,pin=false"),
        ({"devices": ON_GPU._replace(has_own_card=True)}, "caller", None),
        ({"devices": ON_GPU, "tasks": 1, "is_plain": True}, "joblib", "1x1,pin=false"),
        ({"devices": STREAMED}, "fresh", "2x1@2gpu,streams=8,pin=false"),
        ({"devices": STREAMED, "tasks": 6}, "fresh", "2x2@2gpu,streams=3,pin=false"),
        ({"devices": STREAMED, "is_sweep": True}, "dask", "2x1@2gpu,streams=8,pin=false"),
        ({"devices": STREAMED, "max_cpus": 1, "is_plain": True}, "caller", None),
        ({"devices": STREAMED, "fork_only_reason": "a DMatrix"}, "threads", EIGHT_STREAMS),
        ({"devices": ONE_CARD}, "threads", EIGHT_STREAMS),
        ({"devices": ONE_CARD, "max_cpus": 3}, "threads", "1x1@1gpu,streams=3,pin=false"),
        ({"devices": ONE_CARD, "data_bytes": 2 * 10**9}, "threads", "1x4@1gpu,streams=4,pin=false"),
        ({"devices": ONE_CARD, "data_bytes": 10**10}, "caller", None),
        ({"devices": ONE_CARD, "is_library_code": False}, "threads", EIGHT_STREAMS),
        ({"devices": ONE_CARD, "is_library_code": False, "shares_work": False}, "caller", None),
        (BOOSTED_FOLDS, "threads", "5x3,pin=false"),
        (BOOSTED_FOLDS | {"scales_with_threads": False}, "threads", "5x1,pin=false"),
        (BOOSTED_FOLDS | {"own_cpus": 4, "max_cpus": 8}, "threads", "4x1,pin=false"),
        (BOOSTED_FOLDS | {"own_cpus": 1, "joblib_jobs": 4}, "caller", "1x1,pin=false"),
        (BOOSTED_FOLDS | {"layout": GIVEN}, "forked", "4x2"),
        ({"own_cpus": 4}, "caller", "1x4,pin=false"),
        ({"tasks": 5, "scales_with_threads": True}, "forked", "5x3,pin=false"),
        ({"tasks": 5, "scales_with_threads": True} | NO_FORK, "caller", "1x16,pin=false"),
        ({"has_scheduler": True, "max_cpus": 1}, "cluster", None),
        ({"has_scheduler": True, "is_sweep": True, "layout": GIVEN}, "cluster", "4x2"),
        ({"is_sweep": True, "tasks": 1}, "forked", "1x16"),
        ({"is_sweep": True, "needs_dask": True}, "dask", "16x1"),
        ({"is_sweep": True, "caller_only_reason": "a connection"}, "dask", "16x1"),
        ({"is_sweep": True} | NO_FORK, "dask", "16x1"),
    ],
    ids=str,
)
def test_the_backend_and_its_layout(changes, backend, layout):
    choice = choose_backend(USUAL._replace(**changes), MACHINE)
    assert (choice.backend, choice.layout and choice.layout.id) == (backend, layout)


@pytest.mark.parametrize(
    ("changes", "starts_in_caller"),
    [
        ({}, True),
        ({"data_bytes": 10**7}, False),
        ({"needs_workers": True}, False),
        ({"has_warm_workers": True}, False),
        ({"layout": GIVEN}, False),
        ({"fork_hazard": None}, False),
        ({"fork_hazard": None, "has_simple_models": True}, True),
        ({"fork_hazard": None, "has_simple_models": True, "data_bytes": 10**6}, False),
    ],
)
def test_only_small_work_starts_in_the_caller(changes, starts_in_caller):
    needs = USUAL._replace(**{"data_bytes": 1000} | NO_FORK | changes)
    assert bool(choose_backend(needs, MACHINE).seconds_in_caller) == starts_in_caller


def test_the_user_hears_of_an_obstacle_only_if_it_keeps_the_work_from_workers():
    needs = USUAL._replace(caller_only_reason="lock can't be shared")
    assert choose_backend(needs, MACHINE).warns
    assert not choose_backend(needs._replace(max_cpus=1), MACHINE).warns


@pytest.mark.parametrize("changes", [{"has_scheduler": True}, {"layout": Layout(1, gpus=1)}])
def test_the_caller_never_stands_in_for_a_cluster_or_a_card(changes):
    with pytest.raises(InputError, match="because lock can't be shared"):
        choose_backend(
            USUAL._replace(caller_only_reason="lock can't be shared", **changes), MACHINE
        )


def test_short_memory_means_fewer_workers_with_more_threads():
    small = replace(MACHINE, available_bytes=700 * 10**6)
    assert choose_backend(USUAL, small).layout.shape == "4x4"
