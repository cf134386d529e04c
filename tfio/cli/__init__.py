"""The `tfio` command: parses arguments, calls the library, prints.

Command modules import the library inside their functions, so that `--help` starts quickly.
"""

from __future__ import annotations

import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tfio.cli import cache, ckpt_files, ckpt_runs, config, data, deadline, files, tune
from tfio.cli.output import printable

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
ckpt = typer.Typer(no_args_is_help=True, help="Inspect, convert and clean up checkpoints.")
ckpt.add_typer(ckpt_runs.app)
ckpt.add_typer(ckpt_files.app)
app.add_typer(files.app)
app.add_typer(cache.app, name="cache", no_args_is_help=True, help="See and manage the block cache.")
app.add_typer(data.app, name="data", no_args_is_help=True, help="Look into datasets.")
app.add_typer(ckpt, name="ckpt")
app.add_typer(config.app, name="config", no_args_is_help=True, help="Show, write and check settings.")
app.add_typer(tune.app)


@app.callback()
def _options(
    config: Annotated[Path | None, typer.Option(help="The project's settings file.", metavar="FILE")] = None,
) -> None:
    """Files, datasets and checkpoints on any store, through a shared block cache."""
    if config is not None:
        os.environ["TFIO_CONFIG"] = str(config.absolute())


def main() -> None:
    pressed = deadline.enforce()
    try:
        execute()
    except SystemExit as ending:
        if ending.code == deadline.INTERRUPTED:  # The watching thread may not have run yet.
            pressed.set()
            logging.getLogger("asyncio").disabled = True  # It would report the requests that are cut off.
        raise


def execute() -> None:
    """Runs the command in `sys.argv`, and raises `SystemExit`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name need not fit the terminal's encoding.
    try:
        status = app(prog_name="tfio", standalone_mode=False)
    except typer.Abort:
        _fail("nothing was changed", 1)
    except typer.TyperException as error:
        message = error.format_message()
        if message.startswith("Usage:"):  # A group was named without a command.
            print(message, file=sys.stderr)
            sys.exit(2)
        _fail(f"{message} (see --help)", 2)
    except (OSError, ValueError, LookupError, ImportError) as error:
        _fail(str(error.args[0] if isinstance(error, KeyError) and error.args else error), 1)
    except RuntimeError as error:
        # This is how Ctrl-C comes out when it lands inside the start of a thread.
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        status = deadline.INTERRUPTED
    sys.exit(status if isinstance(status, int) else 0)


def _fail(message: str, status: int) -> NoReturn:
    print(f"tfio: {printable(message)}", file=sys.stderr)
    sys.exit(status)
