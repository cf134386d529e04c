"""`tfio config`: the settings in force, and their files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from tfio.cli.output import JsonOption, say, say_json, say_table

app = typer.Typer()


@app.command()
def show(as_json: JsonOption = False) -> None:
    """Print each setting and where it came from. Secrets are masked."""
    from tfio.config import Config
    from tfio.config.display import describe

    settings = list(describe(Config()))
    if as_json:
        say_json({key: {"value": value, "source": source} for key, value, source in settings})
    else:
        say_table(
            ("KEY", "VALUE", "SOURCE"), ((key, _text(value), source) for key, value, source in settings)
        )


def _text(value: object) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


@app.command()
def init(
    file: Annotated[Path | None, typer.Argument(help="By default, tfio.toml here.")] = None,
    user: Annotated[bool, typer.Option("--user", help="Write the file for all your projects.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
) -> None:
    """Write a settings file that explains each key."""
    from tfio.config import editing, sources

    if user and file:
        raise typer.BadParameter("give a file or --user, not both")
    path = (sources.user_file() if user else sources.named_file(file or sources.FILE_NAME)).path
    path = path / sources.FILE_NAME if path.is_dir() else path
    editing.create(path, replace=force)
    say(f"Wrote {path}")


@app.command()
def check(
    file: Annotated[Path | None, typer.Argument(help="By default, the files and variables in use.")] = None,
) -> None:
    """Validate a settings file."""
    from tfio.config import sources

    project = sources.project_file()
    if file is None:
        sources.read_all(project)
        files = sources.files_in_use(project)
    else:
        named = sources.named_file(file)
        # The file that jobs would find here is held to the same rules as they hold it to.
        files = [project if project and project.path.resolve() == named.path.resolve() else named]
        files[0].read()
    for checked in files:
        say(f"{checked.path} is valid.")
    if not files:
        say("There is no settings file; the variables are valid.")
