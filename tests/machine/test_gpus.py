from types import SimpleNamespace

import psutil
import pynvml
import pytest
from msgspec.structs import replace
from support.fake_nvml import ERRORS, Card, card_uuid, install

from throughput.machine.gpus import find_gpus, gpu_meters
from throughput.records.machine import Gpu, GpuSet


@pytest.fixture(autouse=True)
def running(monkeypatch):
    """The names of the machine's processes."""
    names = ["init", None]
    monkeypatch.setattr(
        psutil, "process_iter", lambda _: (SimpleNamespace(info={"name": name}) for name in names)
    )
    return names


def uuids():
    return [card.uuid for card in find_gpus().cards]


def with_mig(monkeypatch):
    first, second = (Card(card_uuid(n, "MIG"), "1g.5gb", 5 * 10**9) for n in range(2))
    install(
        monkeypatch,
        [
            Card(card_uuid(0), instances=[first, None, second]),
            Card(card_uuid(1), total_bytes=10**10),
        ],
    )
    return [first.uuid, second.uuid, card_uuid(1)]


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_every_card_is_described(monkeypatch, count):
    driver = install(monkeypatch, count, near_cpus=(0, 63, 64, 200), processes=2)
    facts = ("Test GPU", 16 * 10**9, 15 * 10**9, (0, 63, 64, 200), False, 2)
    assert find_gpus() == GpuSet(tuple(Gpu(uuid, *facts) for uuid in driver.uuids), "580.65")
    assert driver.sessions == 0


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("3,2,1,0", [3, 2, 1, 0]),
        ("2", [2]),
        ("3, 1", [3, 1]),
        ("1,1", [1]),
        ("1,", [1]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        (f"{card_uuid(2)},{card_uuid(0)}", [2, 0]),
        (f"{card_uuid(3)[:12]},1", [3, 1]),
        ("GPU-", []),
        ("GPU-absent,0", []),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_cuda_visible_devices_selects_and_orders(monkeypatch, visible, expected):
    driver = install(monkeypatch, 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert uuids() == [driver.uuids[index] for index in expected]
    reason = f'CUDA_VISIBLE_DEVICES is "{visible}"' if len(expected) < 4 else None
    assert find_gpus().problem == reason


def test_a_card_that_may_not_be_opened_has_no_number(monkeypatch):
    install(monkeypatch, [Card("GPU-a", is_forbidden=True), Card("GPU-b"), Card("GPU-c")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert uuids() == ["GPU-b"]


def test_indices_of_unlike_cards_are_trusted_only_in_bus_order(monkeypatch):
    install(monkeypatch, [Card("GPU-a", "Slow"), Card("GPU-b", "Fast")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert uuids() == []
    assert "put UUIDs in CUDA_VISIBLE_DEVICES" in find_gpus().problem
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert uuids() == ["GPU-b"]


def test_mig_instances_stand_in_for_their_card(monkeypatch):
    devices = with_mig(monkeypatch)
    assert uuids() == devices
    assert [card.memory_bytes // 10**9 for card in find_gpus().cards] == [5, 5, 10]


def test_mig_instances_are_selected_by_uuid(monkeypatch):
    devices = with_mig(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices[1])
    assert uuids() == [devices[1]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(reversed(devices)))
    assert (uuids(), find_gpus().problem) == (devices[::-1], None)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"mode": pynvml.NVML_COMPUTEMODE_PROHIBITED}, "is in a mode that prohibits computing"),
        ({"instances": [None]}, "has no MIG instance"),
        ({"lost": True}, "is not usable: GPU is lost"),
    ],
)
def test_an_unusable_card_is_left_out_with_its_reason(monkeypatch, fields, reason):
    install(monkeypatch, [Card("GPU-a", **fields), Card("GPU-b")])
    assert (uuids(), find_gpus().problem) == (["GPU-b"], f"GPU 0 {reason}")


def test_exclusive_mode_and_mps_are_recorded(monkeypatch, running):
    install(monkeypatch, 1, mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    assert (find_gpus().cards[0].exclusive, find_gpus().mps) == (True, False)
    running.append("nvidia-cuda-mps-control")
    assert find_gpus().mps


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "no NVIDIA driver is installed"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "is not loaded"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "different versions"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "no permission"),
        (pynvml.NVML_ERROR_UNKNOWN, "NVML failed: Unknown Error"),
        (None, "sees no GPU"),
    ],
)
def test_no_working_driver_gives_the_true_reason(monkeypatch, code, reason):
    install(monkeypatch, 0, errors=code and {"nvmlInit": code})
    assert uuids() == []
    assert reason in find_gpus().problem


ESSENTIAL = ["nvmlInit", "nvmlDeviceGetCount", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetUUID"]
FOR_MIG = [
    "nvmlDeviceGetMigMode",
    "nvmlDeviceGetMaxMigDeviceCount",
    "nvmlDeviceGetMigDeviceHandleByIndex",
]
# The calls that can be done without, and what a card reads as when they fail.
OPTIONAL = {
    "nvmlDeviceGetName": {"name": None},
    "nvmlDeviceGetMemoryInfo": {"memory_bytes": None, "free_bytes": None},
    "nvmlDeviceGetCpuAffinity": {"near_cpus": ()},
    "nvmlDeviceGetComputeRunningProcesses": {"other_processes": None},
    "nvmlDeviceGetComputeMode": {},
    "nvmlDeviceGetDisplayActive": {},
    "nvmlSystemGetDriverVersion": {},
    "nvmlShutdown": {},
}


def test_the_tests_of_errors_cover_every_call(monkeypatch):
    driver = install(monkeypatch, 1, instances=[Card("MIG-a")])
    find_gpus()
    assert set(driver.calls) == {*ESSENTIAL, *FOR_MIG, *OPTIONAL}


@pytest.mark.parametrize("call", ESSENTIAL)
def test_any_error_from_an_essential_call_gives_a_reason(monkeypatch, call):
    driver = install(monkeypatch, 2)
    for driver.errors[call] in ERRORS:
        found = find_gpus()
        assert (found.cards, bool(found.problem), driver.sessions) == ((), True, 0)


@pytest.mark.parametrize("call", FOR_MIG)
def test_any_error_about_mig_spares_the_other_cards(monkeypatch, call):
    driver = install(monkeypatch, [Card("GPU-a", instances=[Card("MIG-a")]), Card("GPU-b")])
    for driver.errors[call] in ERRORS:
        assert uuids() == (["GPU-a", "GPU-b"] if call == "nvmlDeviceGetMigMode" else ["GPU-b"])


@pytest.mark.parametrize("call", OPTIONAL)
def test_any_error_from_another_call_loses_only_its_field(monkeypatch, call):
    driver = install(monkeypatch, 1, near_cpus=(1,))
    expected = replace(find_gpus().cards[0], **OPTIONAL[call])
    for driver.errors[call] in ERRORS:
        assert find_gpus().cards == (expected,)


def test_a_name_that_is_not_text_is_unknown(monkeypatch):
    install(monkeypatch)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda card: b"\xf8".decode())
    assert [card.name for card in find_gpus().cards] == [None]


def test_the_displays_card_and_a_small_one_come_last(monkeypatch):
    cards = [Card("GPU-small", total_bytes=4 * 10**9), Card("GPU-display", has_display=True)]
    install(monkeypatch, [*cards, Card("GPU-free", total_bytes=16 * 10**9 - 10**8)])
    assert uuids() == ["GPU-free", "GPU-display", "GPU-small"]


def test_mps_is_known_by_its_pipe(monkeypatch, tmp_path):
    install(monkeypatch)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    (tmp_path / "control").touch()
    assert find_gpus().mps


def test_the_callers_own_context_is_not_someone_elses_work(monkeypatch):
    with gpu_meters(install(monkeypatch, processes=3).uuids, caller=2) as (meter,):
        assert meter.result().processes_before == 2
