import pytest

from tests.support.stand_ins import nvml


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return nvml.compile_into(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return nvml.Driver(library, tmp_path / "nvml")
