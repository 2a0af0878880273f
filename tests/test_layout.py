import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from support.machines import machine

from throughput.errors import InputError
from throughput.experiment.read import expand, parse_layout
from throughput.experiment.schema import Block
from throughput.records.layout import Layout


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("8x2", Layout(8, 2)),
        ("8x1@2gpu", Layout(8, 1, 2)),
        (
            "2x2,pin=false,OMP_WAIT_POLICY=passive",
            Layout(2, 2, pin=False, env=(("OMP_WAIT_POLICY", "passive"),)),
        ),
        ("1x2,A=,OMP_PLACES={0,1}", Layout(1, 2, env=(("A", ""), ("OMP_PLACES", "{0,1}")))),
    ],
)
def test_an_id_names_its_layout(text, layout):
    assert parse_layout(text) == layout
    assert layout.id == text


def test_an_id_may_be_typed_loosely():
    assert parse_layout(" 8 × 1 @ 2 GPUs, B=2, A=1,pin=True ").id == "8x1@2gpu,A=1,B=2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8", 'write one like "8x2"'),
        ("2x2,pin=maybe", "is not a layout"),
        ("0x1", "at least 1"),
        ("3x1@2gpu", "divide evenly"),
        ("5000x1", "up to 4,096"),
        ("1x1,OMP_NUM_THREADS=4", "use the threads axis"),
    ],
)
def test_a_bad_id_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_layout(text)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    counts=st.tuples(st.integers(1, 64), st.integers(1, 64), st.integers(0, 4)),
    pin=st.booleans(),
    env=st.dictionaries(
        st.sampled_from(["A", "b_1", "OMP_PLACES"]),
        st.lists(st.sampled_from([",", "=", " ", "\n", "a", "a=", "1", "{", "é"]), max_size=4),
    ),
)
def test_every_layout_that_a_grid_accepts_is_read_back_from_its_id(counts, pin, env):
    per_gpu, threads, gpus = counts
    axes = {name: ["".join(pieces)] for name, pieces in env.items()}
    block = Block([per_gpu * max(gpus, 1)], [threads], [gpus], pin=(pin,), env=axes)
    try:
        _, cells = expand([block], Layout(), machine(2))
    except InputError:
        reject()
    assert [parse_layout(cell.layout.id) for cell in cells] == [cell.layout for cell in cells]
