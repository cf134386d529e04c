"""python -m bench [SUITE ...] [--only REGEX] [--rounds N] [--publish]"""

from __future__ import annotations

import argparse
import importlib
import os
import pickle
import signal
from types import ModuleType

from bench.harness import QUIET_CLOUD, WORK, Bench, Result
from bench.report import publish
from bench.store import Store

SUITES = {
    "reads": "Reading through the cache",
    "files": "Files",
    "gfile": "gfile and HTTP",
    "tfrecord": "TFRecord",
    "formats": "Other dataset formats",
    "training": "Training",
    "checkpoint_reads": "Reading checkpoints",
    "checkpoint_saves": "Saving checkpoints",
    "tuning": "Tuning, metrics and the command line",
    "interrupts": "Ctrl-C",
    "scale": "Scale",
}


def run(suite: ModuleType, rounds: int, only: str) -> list[Result]:
    with Store() as store:
        os.environ.update(QUIET_CLOUD, AWS_ENDPOINT_URL=store.endpoint)
        bench = Bench(store, rounds, only)
        with bench.new_cache() as env:
            os.environ.update(env)
            suite.run(bench)
    return bench.results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description="Benchmarks tfio beside its peers.")
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the rows that match")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--prepare", action="store_true", help="only install the peers that need their own environment"
    )
    parser.add_argument(
        "--publish", action="store_true", help="write each suite's last whole run to docs/performance.md"
    )
    arguments = parser.parse_args()
    # A shell starts background jobs with Ctrl-C ignored, and child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    saved = WORK / "results"
    saved.mkdir(parents=True, exist_ok=True)
    for name in arguments.suites or SUITES:
        suite = importlib.import_module(f"bench.suites.{name}")
        if arguments.prepare:
            getattr(suite, "prepare", lambda: None)()
            continue
        results = run(suite, arguments.rounds, arguments.only)
        if not arguments.only:
            (saved / name).write_bytes(pickle.dumps(results))
    if arguments.publish:
        publish({title: pickle.loads((saved / name).read_bytes()) for name, title in SUITES.items()})


main()
