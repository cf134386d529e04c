"""fsspec's own conformance suite, on each kind of store."""

import posixpath

import pytest
from fsspec.tests import abstract

import tfio


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, root):
        return tfio.filesystem(root.partition("://")[0] if "://" in root else "file")

    @pytest.fixture
    def fs_path(self, fs, root):
        return fs._strip_protocol(root)

    @pytest.fixture
    def fs_join(self):
        return posixpath.join

    @pytest.fixture
    def supports_empty_directories(self, root):
        return not root.startswith("s3://")


class TestCopy(abstract.AbstractCopyTests, Fixtures): ...


class TestGet(abstract.AbstractGetTests, Fixtures): ...


class TestPut(abstract.AbstractPutTests, Fixtures): ...


class TestOpen(abstract.AbstractOpenTests, Fixtures): ...


class TestPipe(abstract.AbstractPipeTests, Fixtures): ...
