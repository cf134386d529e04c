"""Shows that the tests can fail: breaks each promise in a copy of the code, and runs the test that holds it.

python -m tests.mutations
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from bench.harness import ROOT


class Mutation(NamedTuple):
    promise: int
    file: str
    sound: str
    broken: str
    test: str


MUTATIONS = [
    Mutation(1, "tfio/fs/backends/s3_read.py", "if _signature(etag) != entry.signature:", "if False:",
             "fs/test_reading.py::test_a_store_that_ignores_the_condition_cannot_slip_in_another_version"),
    Mutation(1, "cache/tfio_cache/cache.py", 'origin, signature or "", size', 'origin, "", size',
             "cache/test_model.py::TestCacheMachine"),
    Mutation(1, "tfio/fs/readahead.py", "max(0, offset - self._began)", "offset - self._began",
             "fs/test_positions.py::test_any_history_of_reads_and_seeks"),
    Mutation(2, "tfio/fs/storage.py", "if not (remembered and settings.stat_max_age and _cached(backend, settings)):",
             "settings = __import__('dataclasses').replace(settings, stat_max_age=60)\n        if False:",
             "fs/test_storage.py::test_a_listing_sees_another_clients_changes"),
    Mutation(3, "cache/tfio_cache/folder.py", "fcntl.LOCK_EX | fcntl.LOCK_NB", "fcntl.LOCK_SH | fcntl.LOCK_NB",
             "cache/test_processes.py::test_eight_processes_fetch_each_block_once"),
    Mutation(4, "cache/tfio_cache/ledger.py", "self.trim(limit_bytes - total)", "pass",
             "cache/test_behaviour.py::test_the_least_recently_used_block_goes_first"),
    Mutation(4, "cache/tfio_cache/scheduler.py", "return self.used_bytes + size_bytes <= self.budget_bytes", "return True",
             "cache/test_processes.py::test_one_budget_bounds_the_readahead_of_all_files_and_closing_cancels_it"),
    Mutation(5, "cache/tfio_cache/blockfile.py", " or _hash(out) != whole", "",
             "cache/test_disk_faults.py::test_a_damaged_block_is_fetched_again"),
    Mutation(6, "cache/tfio_cache/database.py", 'for suffix in (TEMPORARY, ""):', 'for suffix in ("",):',
             "cache/test_processes.py::test_kills_during_writes_leak_no_disk"),
    Mutation(6, "cache/tfio_cache/loader.py", "unclaimed=time.monotonic() > deadline", "unclaimed=False",
             "cache/test_processes.py::test_a_waiter_takes_over_from_a_fetcher_that_dies_or_stops"),
    Mutation(7, "tfio/fs/writer.py", "if reason := self.raw.unintended():", "if reason := None:",
             "fs/test_writes.py::test_a_close_during_a_new_exception_warns"),
    Mutation(7, "tfio/fs/parts.py", "free if len(free) == part_size(self._index, upload.part_bytes) else bytearray()", "free",
             "fs/test_parts.py::test_any_writes_arrive_in_order_also_where_the_parts_grow"),
    Mutation(8, "cache/tfio_cache/database.py", "if _NAME.fullmatch(name):", "if True:",
             "cache/test_disk_faults.py::test_a_ledger_row_cannot_delete_outside_the_folder"),
    Mutation(8, "tfio/fs/entry.py", 'if "@" not in url and "?" not in url and "#" not in url:', "if True:",
             "backends/test_secrets.py::test_http"),
]  # fmt: skip


def run_test(copy, test):
    env = {**os.environ, "PYTHONPATH": f"{copy}{os.pathsep}{copy / 'cache'}", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-x", "--timeout", "60", f"tests/{test}"]
    return subprocess.run(command, cwd=copy, env=env, capture_output=True).returncode


def main():
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("tfio", "cache", "tests", "bench"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns(".work", "__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for mutation in MUTATIONS:
            path = copy / mutation.file
            source = path.read_text()
            path.write_text(source.replace(mutation.sound, mutation.broken))
            caught = run_test(copy, mutation.test) == 1
            path.write_text(source)
            caught = caught and run_test(copy, mutation.test) == 0
            survivors += not caught
            print(
                f"promise {mutation.promise}: {'caught by' if caught else 'NOT CAUGHT BY'} {mutation.test}",
                flush=True,
            )
    sys.exit(survivors)


if __name__ == "__main__":
    main()
