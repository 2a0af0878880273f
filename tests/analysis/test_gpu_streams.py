"""Streams in a run's answers, in `tune`, plans and imports, and processes on a real H100."""

import shutil

import pytest
from support.machines import machine
from support.running import ROOT, cli_here
from support.simulation import World, simulate, stored, tune

import throughput
from throughput import InputError, Layout
from throughput.experiment.read import resolve
from throughput.placement import place

# As an H100 was measured to be on 100,000 rows.
LIKE_AN_H100 = {"seconds": 4, "gpu_seconds": 0.1, "gpu_busy": 0.4, "gpu_switching": 4}
BLOCKS = [{"gpus": 1, "procs_per_gpu": [1, 4]}, {"gpus": 1, "streams": 4}]
FOUR_STREAMS = "1x1@1gpu,streams=4"


@pytest.mark.parametrize(("name", "losses"), [("xgb", 1), ("xgb-gpu", 2)])
def test_processes_that_lose_on_a_real_card_have_one_cause(tmp_path, name, losses):
    shutil.copytree(ROOT / f"reports/example-{name}", tmp_path / "run")
    summary = throughput.load(tmp_path / "run")._summary
    losers = [row for row in summary.layouts if row.id == "4x1@1gpu" and row.gpu_boost < 1]
    assert [row.limit for row in losers] == ["gpu-time-slicing"] * losses
    (finding,) = (text for text in summary.findings if "GPU" in text)
    assert finding.startswith("Processes take turns on the GPU")
    assert FOUR_STREAMS in finding


def test_a_report_says_how_much_of_a_model_goes_on_the_host(tmp_path):
    shutil.copytree(ROOT / "reports/example-xgb", tmp_path / "run")
    report = " ".join(cli_here("report", tmp_path / "run").stdout.split())
    assert "At 1x1@1gpu, 58% of a model's time goes on the host" in report
    assert "Making its matrix takes 13%" in report
    assert "may be faster with streams, which were not tried" in report


@pytest.mark.parametrize("id", [FOUR_STREAMS, "4x2@2gpu,streams=3,pin=false,OMP_PLACES={0,1}"])
def test_an_id_reads_back(id):
    assert Layout.parse(id).id == id


@pytest.mark.parametrize("id", ["4x1,streams=2", "1x1@1gpu,streams=0", "1x1@1gpu,streams=many"])
def test_impossible_streams_are_refused(id):
    with pytest.raises(InputError, match="streams"):
        Layout.parse(id)


def test_a_block_gives_streams_only_to_its_gpu_layouts():
    def ids(block):
        document = {"workload": {"kind": "xgboost"}, "grid": [block]}
        return [cell.layout.id for cell in resolve(document, "x", machine(8, gpus=1)).cells]

    found = ids({"gpus": [0, 1], "streams": ["cores", 4]})
    assert found == ["1x1", "1x1@1gpu", FOUR_STREAMS, "1x1@1gpu,streams=8"]
    with pytest.raises(InputError, match=r"grid\[1\].streams: this block has no GPUs"):
        ids({"streams": 4})


def test_each_stream_has_cpus_of_its_own():
    slots = place(machine(16, sockets=2, gpus=2), Layout(2, 2, gpus=2, streams=3))
    assert [slot.cpus for slot in slots] == [tuple(range(6)), tuple(range(8, 14))]


def test_the_best_layout_with_streams_says_how_to_use_them():
    summary, rows = simulate(World(machine(8, gpus=1), **LIKE_AN_H100), BLOCKS)
    assert (rows[FOUR_STREAMS].gpu_boost, rows[FOUR_STREAMS].demand) == (pytest.approx(2.5), 4)
    assert (rows["1x1@1gpu"].host_share, rows[FOUR_STREAMS].host_share) == (
        pytest.approx(0.6),
        None,
    )
    assert summary.answers.layout.text.endswith(f'or a sweep layout="{FOUR_STREAMS}".')
    assert summary.answers.layout.command is None


def test_tune_finds_the_streams():
    world = World(machine(16, gpus=1), **LIKE_AN_H100)
    assert tune(world, 120).best[0].id == FOUR_STREAMS


def test_a_plan_counts_waves_of_all_the_streams_and_a_table_of_them_imports(tmp_path):
    run = stored(tmp_path / "run", World(machine(8, gpus=1), **LIKE_AN_H100), BLOCKS)
    one, four, eight = (
        throughput.plan(run, models, layout=FOUR_STREAMS).plans[0].seconds for models in (1, 4, 8)
    )
    assert (four - one, eight - four) == pytest.approx((0, 0.16), abs=1e-6)

    (tmp_path / "times.csv").write_text(
        "gpus,procs_per_gpu,streams,seconds_per_model\n1,1,1,0.1\n1,4,1,0.2\n1,1,4,0.04\n"
    )
    assert cli_here("report", run.path).returncode == 0
    for table in (tmp_path / "times.csv", run.path / "layouts.csv"):
        out = tmp_path / table.stem
        assert cli_here("import", table, "--out", out).returncode == 0
        summary = throughput.load(out)._summary
        assert summary.best[0].id == FOUR_STREAMS
        assert summary.layouts[-1].latency.mean == pytest.approx(0.16)
        assert any("take turns" in text for text in summary.findings)
