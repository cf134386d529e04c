import pytest

from tfio.data.formats import arrow, framed, parquet, rows, tar


@pytest.fixture
def task_bytes(monkeypatch):
    """Sets the size of a task, so that small files have many."""

    def set_to(size_bytes):
        for module in (arrow, parquet, rows):
            monkeypatch.setattr(module, "TASK_BYTES", size_bytes)
        for format in (framed.Framed, tar.Tar):
            monkeypatch.setattr(format, "step_bytes", size_bytes)
        monkeypatch.setattr(framed, "_INDEX_STEP_BYTES", max(1, size_bytes // 2))
        monkeypatch.setattr(parquet, "_WHOLE_GROUP_BYTES", 2 * size_bytes)

    return set_to
