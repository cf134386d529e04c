"""python -m bench [SUITE ...] [--only REGEX] [--rounds N]"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil

from bench import suites
from bench.harness import QUIET_CLOUD, Bench
from bench.store import Store


def main() -> None:
    names = [
        module.name for module in pkgutil.iter_modules(suites.__path__) if not module.name.startswith("_")
    ]
    parser = argparse.ArgumentParser(prog="python -m bench", description="Benchmarks tfio beside its peers.")
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(names)}; by default all"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the rows that match")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.suites or names:
        with Store() as store:
            os.environ.update(QUIET_CLOUD, AWS_ENDPOINT_URL=store.endpoint)
            bench = Bench(store, arguments.rounds, arguments.only)
            with bench.new_cache() as env:
                os.environ.update(env)
                importlib.import_module(f"bench.suites.{name}").run(bench)


main()
