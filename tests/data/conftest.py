import pytest
from support.loading import load_data

from throughput.errors import InputError
from throughput.records.experiment import DataSpec


@pytest.fixture
def load(tmp_path):
    """Save text or bytes as a file, and load it with "y" as the target unless told otherwise."""

    def load(content, /, path="train.csv", available_bytes=2**33, **options):
        (tmp_path / path).write_bytes(content.encode() if isinstance(content, str) else content)
        spec = DataSpec(path=path, **{"target": "y", **options})
        return load_data(spec, tmp_path, available_bytes)

    return load


@pytest.fixture
def refusal(load):
    """Return the message with which a file is refused."""

    def refusal(content, /, **options):
        with pytest.raises(InputError) as caught:
            load(content, **options)
        return str(caught.value)

    return refusal
