import pynvml
import pytest
from msgspec.structs import replace
from support.fake_nvml import ERRORS, install

from throughput.machine.gpus import gpu_meters
from throughput.records.trial import GpuTelemetry

EVERYTHING = GpuTelemetry.__struct_fields__[1:]
# Calls that fail together, and the fields that are then unknown.
LOSSES = {
    ("nvmlInit",): EVERYTHING,
    ("nvmlDeviceGetHandleByUUID",): EVERYTHING,
    ("nvmlShutdown",): (),
    ("nvmlDeviceGetUtilizationRates",): ("busy_share", "memory_busy_share"),
    ("nvmlDeviceGetMemoryInfo",): ("memory_bytes", "memory_before_bytes"),
    ("nvmlDeviceGetComputeRunningProcesses",): ("processes_before",),
    ("nvmlDeviceGetPowerUsage",): ("watts",),
    ("nvmlDeviceGetClockInfo",): ("clock_hertz", "memory_clock_hertz"),
    ("nvmlDeviceGetTemperatureV",): (),
    ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"): ("temperature_celsius",),
    ("nvmlDeviceGetCurrentClocksEventReasons",): (),
    ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"): (
        "throttled_by",
    ),
}


def measure(driver):
    with gpu_meters(driver.uuids) as (meter,):
        meter.sample()
        return meter.result()


def test_samples_become_means_and_peaks_apart_from_what_was_there_before(monkeypatch):
    driver = install(monkeypatch, 2, processes=1)
    card = driver.cards[1]
    with gpu_meters([card.uuid, card.uuid]) as (meter,):
        card.used_bytes, card.processes, card.celsius = 5 * 10**9, 3, 85
        card.throttle_bits = pynvml.nvmlClocksEventReasonSwThermalSlowdown
        meter.sample()
        card.used_bytes, card.celsius, card.busy_percent = 2 * 10**9, 70, 20
        card.milliwatts, card.megahertz = 50_000, 500
        card.throttle_bits = pynvml.nvmlClocksEventReasonSwPowerCap
        meter.sample()
    assert meter.result() == GpuTelemetry(
        uuid=card.uuid,
        busy_share=0.5,
        memory_busy_share=0.3,
        memory_bytes=5e9,
        temperature_celsius=85,
        watts=100,
        clock_hertz=1e9,
        memory_clock_hertz=5e9,
        throttled_by=("power cap", "thermal"),
        memory_before_bytes=1e9,
        processes_before=1,
    )
    assert driver.sessions == 0


def test_an_idle_card_is_not_throttled(monkeypatch):
    driver = install(monkeypatch, 1, throttle_bits=pynvml.nvmlClocksEventReasonGpuIdle)
    assert measure(driver).throttled_by == ()


def test_a_card_that_is_lost_keeps_its_earlier_samples(monkeypatch):
    driver = install(monkeypatch, 1)
    expected = measure(driver)
    with gpu_meters(driver.uuids) as (meter,):
        meter.sample()
        driver.cards[0].lost = True
        meter.sample()
    assert meter.result() == expected


def test_cpu_workers_leave_nvml_alone(monkeypatch):
    driver = install(monkeypatch, 1)
    with gpu_meters([None, None]) as meters:
        assert (meters, driver.calls) == ([], [])


@pytest.mark.parametrize("calls", LOSSES, ids="+".join)
def test_any_error_loses_only_the_readings_of_that_call(monkeypatch, calls):
    driver = install(monkeypatch, 1)
    expected = replace(measure(driver), **dict.fromkeys(LOSSES[calls]))
    assert set(driver.calls) <= {call for group in LOSSES for call in group}
    for code in ERRORS:
        driver.errors = dict.fromkeys(calls, code)
        assert measure(driver) == expected
