import pytest

from tests.tuning import jobs
from tfio.tuning import traces


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """Runs a job with tracing on and no disk tier, and gives the trace."""

    def run(job, **settings):
        with monkeypatch.context() as patch:
            patch.setenv("TFIO_TRACE", str(tmp_path / "trace"))
            jobs.run(job, None, **settings)
        return traces.load(tmp_path / "trace")

    return run
