"""Imports point one way, and importing tfio loads nothing heavy."""

import ast
import subprocess
import sys

import pytest

from bench.harness import ROOT

# A layer may import itself and those in earlier rows.
LAYERS = [
    ["tfio_cache"],
    ["tfio.errors"],
    ["tfio.fs.entry"],
    ["tfio.fs.urls"],
    ["tfio.config", "tfio.crc32c"],
    ["tfio.fs"],
    ["tfio.metrics"],
    ["tfio.data", "tfio.checkpoint", "tfio.gfile"],
    ["tfio.tuning"],
    ["tfio.cli"],
    ["tfio.__main__"],
]
RANKS = {layer: rank for rank, row in enumerate(LAYERS) for layer in row}


def layer_of(module):
    return next((layer for layer in RANKS if f"{module}.".startswith(f"{layer}.")), None)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for root, package in [(ROOT, "tfio"), (ROOT / "cache", "tfio_cache")]:
        for path in set((root / package).rglob("*.py")) - {ROOT / "tfio" / "__init__.py"}:
            own = layer_of(".".join(path.relative_to(root).with_suffix("").parts))
            assert own, f"{path} is in no layer"
            for name in imports_of(path):
                other = layer_of(name)
                upward = other not in (None, own) and RANKS[other] >= RANKS[own]
                if upward or name.startswith(("bench", "tests", *(["fsspec"] * (own == "tfio_cache")))):
                    wrong.append((str(path), name))
    assert wrong == []


@pytest.mark.parametrize("module", ["tfio", "tfio.cli"])
def test_importing_loads_no_heavy_library(module):
    heavy = {"numpy", "numba", "pyarrow", "torch", "tensorflow", "ray", "fsspec", "aiohttp", "botocore"}
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import {module}, sys; print(*sys.modules)"], text=True
    )
    assert heavy & set(loaded.split()) == set()


def test_every_public_name_loads():
    import tfio

    assert [getattr(tfio, name).__name__ for name in tfio.__all__] == tfio.__all__
