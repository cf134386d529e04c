"""Whatever a file does to the HDF5 library, the caller gets an error, and can go on."""

import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tfio
from tests.checkpoint import fuzzing
from tests.checkpoint.fuzzing import TENSORS, hdf5_file
from tests.checkpoint.making import assert_same, load, put_folder
from tfio.checkpoint.formats import hdf5

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def sound(tmp_path, monkeypatch):
    """Checks that a sound file loads."""
    monkeypatch.setattr(hdf5, "STALL_SECONDS", 0.3)
    path = put_folder(tmp_path, {"sound.h5": hdf5_file()}) / "sound.h5"
    return lambda: assert_same(load(path)["layers/dense/vars/0"], TENSORS["w"])


def child():
    return hdf5.ask.__self__._running[0]


def changed(mark, distance, new):
    data = bytearray(hdf5_file())
    at = data.index(mark) + distance
    data[at : at + len(new)] = new
    return bytes(data)


DAMAGE = {
    "a heap entry of no size": lambda: changed(b"GCOL", 16, bytes(16)),
    "a string type of no known kind": lambda: changed(b"dtype\0\0\0\x19", 9, b"\x0d"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_file_that_stalls_or_crashes_h5py_is_refused(tmp_path, sound, kind):
    with pytest.raises(tfio.DataLossError, match=r"m\.h5: the HDF5 data is damaged"):
        load(put_folder(tmp_path, {"m.h5": DAMAGE[kind]()}) / "m.h5")
    sound()


def test_only_documented_errors_come_out(tmp_path, sound):
    readable = [fuzzing.exercise(tmp_path, fuzzing.hdf5_case(random.Random(seed))) for seed in range(12)]
    assert 0 < sum(readable) < len(readable)


def test_threads_share_one_child_and_a_fork_gets_its_own(sound):
    sound()
    first = child()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: sound(), range(20)))
    if not (pid := os.fork()):
        status = 1
        try:
            sound()
            status = child().pid == first.pid
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    sound()
    assert child() is first


def test_a_child_that_has_gone_is_replaced(sound):
    sound()
    child().kill()
    sound()


@pytest.mark.parametrize(("fault", "message"), [(403, "AccessDenied"), ("kill", "status -9")])
def test_other_failures_are_not_taken_for_damage(store, sound, fault, message):
    sound()
    url, pid = store.put("b/m.h5", hdf5_file()), child().pid

    def fail(request):
        if request.headers.get("range", "bytes=0-")[:8] != "bytes=0-":
            return os.kill(pid, signal.SIGKILL) if fault == "kill" else fault

    store.fault = fail
    with pytest.raises(OSError, match=message) as caught:
        load(url, config={"cache": {"block_size": 4096}})
    assert not isinstance(caught.value, tfio.DataLossError)


def test_without_h5py_the_extra_is_named(sound, monkeypatch):
    sound()
    child().kill()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"tfio\[keras\]"):
        sound()
