import pytest

from tests.support import model, saved


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=0, help="how many cases each seeded test runs")


@pytest.fixture(autouse=True)
def _internal_errors_show(monkeypatch):
    monkeypatch.setenv("LNFUSE_DEBUG", "1")


@pytest.fixture
def seeds(request):
    """One of four shares of the seeds, so that the shares can run side by side."""

    def take(default, share):
        return range(share, request.config.getoption("--cases") or default, 4)

    return take


@pytest.fixture
def source(tmp_path):
    return saved(model(), tmp_path / "in.onnx")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"
