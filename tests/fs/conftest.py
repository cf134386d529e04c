import uuid

import pytest

from tfio.fs.storage import Storage


@pytest.fixture
def storage():
    return Storage()


@pytest.fixture(params=["local", "memory", "s3"])
def root(request, tmp_path):
    """The URL of an empty folder on each kind of store."""
    if request.param == "s3":
        return request.getfixturevalue("s3")
    url = str(tmp_path / "root") if request.param == "local" else f"memory://{uuid.uuid4().hex}"
    Storage().makedirs(url)
    if request.param == "memory":
        request.addfinalizer(lambda: Storage().remove_tree(url, missing_ok=True))
    return url
