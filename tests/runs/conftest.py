import uuid

import pytest


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """An empty folder on the local disk, on the loopback store, in memory or on a real S3 server."""
    if request.param == "s3":
        request.getfixturevalue("store")
        return "s3://b/root"
    if request.param == "server":
        return request.getfixturevalue("s3") + "/root"
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else str(tmp_path / "root")
