"""Each test here compiles kernels in a new process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tfio

ROOT = Path(__file__).parents[2]
READ = """
import sys, tfio
from tfio.data.formats.tfrecord.kernels.framing import frame
assert tfio.__file__.startswith(sys.argv[1])
print(list(tfio.read_records("records")), "loaded" if frame.stats.cache_hits else "compiled")
"""
FUZZ = """
import numpy as np, pytest
from tests.tfrecord import fuzz, test_framing
from tfio.data.formats.tfrecord.kernels import framing, machine
with pytest.raises(IndexError):
    framing.frame(np.zeros(4, np.uint8), 0, 100, np.zeros(9, np.int64))
test_framing.test_records_of_every_size_pass_their_checksums(bytes)
print(machine.CRC_INSTRUCTION, min(fuzz.run(300, 1)) > 1000)
"""


def run(code, folder, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [sys.executable, "-c", code, str(folder)]
    result = subprocess.run(command, cwd=folder, env=inherited | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_fuzzing_stays_in_bounds_on_a_cpu_without_the_crc_instruction():
    assert run(FUZZ, ROOT, NUMBA_BOUNDSCHECK="1", NUMBA_CPU_NAME="generic") == "None True"


@pytest.fixture
def install(tmp_path):
    """A copy of the package in whose folder not even root can keep kernels."""
    shutil.copytree(
        Path(tfio.__file__).parent, tmp_path / "tfio", ignore=shutil.ignore_patterns("__pycache__")
    )
    (tmp_path / "tfio/data/formats/tfrecord/kernels/__pycache__").touch()
    with tfio.RecordWriter(tmp_path / "records") as writer:
        writer.write(b"x")
    return tmp_path


def test_a_read_only_install_compiles_once_and_again_after_an_upgrade(install):
    home = {"HOME": str(install / "home"), "XDG_CACHE_HOME": str(install / "home")}
    assert run(READ, install, **home) == "[b'x'] compiled"
    assert run(READ, install, **home) == "[b'x'] loaded"
    with open(install / "tfio/data/formats/tfrecord/kernels/machine.py", "a") as dependency:
        dependency.write("# Changed.\n")
    assert run(READ, install, **home) == "[b'x'] compiled"
    for path in (install / "home").rglob("*.nb[ic]"):
        path.write_bytes(b"damaged")
    assert run(READ, install, **home) == "[b'x'] compiled"
    assert run(READ, install, **home).startswith("[b'x']")  # This one fills the cache again.
    assert run(READ, install, **home) == "[b'x'] loaded"


def test_kernels_work_where_no_folder_is_writable(install):
    nowhere = str(install / "records/home")
    assert run(READ, install, HOME=nowhere, XDG_CACHE_HOME=nowhere) == "[b'x'] compiled"


def test_writing_and_detecting_load_no_compiler(tmp_path):
    code = (
        "import sys, tfio; from tfio.data.formats.tfrecord import looks_like\n"
        "with tfio.RecordWriter('a') as writer: writer.write({'x': 1})\n"
        "print(looks_like(open('a', 'rb').read()), 'numba' in sys.modules)"
    )
    assert run(code, tmp_path) == "True False"
