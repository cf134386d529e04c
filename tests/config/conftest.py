import os

import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty working folder, and no variable set."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home" / ".cache"))
    monkeypatch.delenv("TFIO_CACHE_DIRECTORY")
    assert not [name for name in os.environ if name.startswith(("TFIO_CACHE", "TFIO_FETCH"))]
    return folder


@pytest.fixture
def user_file():
    from tfio.config import sources

    path = sources.user_file().path
    path.parent.mkdir(parents=True)
    return path
