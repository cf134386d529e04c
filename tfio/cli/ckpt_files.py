"""`tfio ckpt show`, `verify`, `diff` and `convert`: the commands that look inside one checkpoint."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfio.cli.ckpt_reports import count_text, names_text
from tfio.cli.output import JsonOption, printable, progress, say, say_json, say_table, size_text

if TYPE_CHECKING:
    from tfio.checkpoint.measuring import Change
    from tfio.checkpoint.reader import Checkpoint
    from tfio.checkpoint.table import TensorInfo

app = typer.Typer()

Url = Annotated[
    str, typer.Argument(help="A checkpoint's file, prefix or folder; or a run, for its latest step.")
]
Include = Annotated[
    list[str] | None, typer.Option(help="Only names that match; may be repeated.", metavar="GLOB")
]
Exclude = Annotated[
    list[str] | None, typer.Option(help="No names that match; may be repeated.", metavar="GLOB")
]

_METADATA_ROWS = 20
_VALUE_WIDTH = 80


def _open(url: str) -> Checkpoint:
    from tfio.checkpoint.reader import open_checkpoint

    return open_checkpoint(url)


@app.command()
def show(
    url: Url,
    name: Annotated[str | None, typer.Argument(help="A tensor whose values to print.")] = None,
    part: Annotated[str | None, typer.Option("--slice", help="Only this part of it, such as 0,:8.")] = None,
    stats: Annotated[bool, typer.Option("--stats", help="Read the tensors: range, mean, NaNs.")] = False,
    include: Include = None,
    exclude: Exclude = None,
    json: JsonOption = False,
) -> None:
    """List a checkpoint's tensors, or print one."""
    from tfio.checkpoint.selection import select

    if name is None and part is not None:
        raise typer.BadParameter("name the tensor to take it from", param_hint="--slice")
    with _open(url) as checkpoint:
        if name is not None:
            return _show_one(checkpoint, name, part, stats, json)
        names = select({*checkpoint, *checkpoint.opaque, *checkpoint.metadata}, include or (), exclude or ())
        tensors = [checkpoint.info(name) for name in checkpoint if name in names]
        rows = _describe_all(checkpoint, tensors, stats)
    bytes_by_dtype: Counter[str] = Counter()
    for row in rows:
        bytes_by_dtype[row["dtype"]] += row["bytes"]
    elements, total_bytes = sum(tensor.size for tensor in tensors), bytes_by_dtype.total()
    opaque = {name: kind for name, kind in checkpoint.opaque.items() if name in names}
    metadata = {name: value for name, value in checkpoint.metadata.items() if name in names}
    if json:
        totals = {"tensors": len(rows), "elements": elements, "bytes": total_bytes}
        about = {"format": checkpoint.format, "files": [file.label for file in checkpoint.files]}
        return say_json(
            {**about, "tensors": rows, "opaque": opaque, "metadata": _plain(metadata), "totals": totals}
        )
    _say_tensors(rows, stats)
    if opaque:
        say()
        say_table(["OPAQUE", "TYPE"], opaque.items())
    if metadata:
        say()
        say_table(
            ["METADATA", "VALUE"], [(key, _brief(metadata[key])) for key in list(metadata)[:_METADATA_ROWS]]
        )
        if len(metadata) > _METADATA_ROWS:
            say(f"and {len(metadata) - _METADATA_ROWS} more; --json prints all")
    shares = ", ".join(f"{dtype} {size_text(size)}" for dtype, size in bytes_by_dtype.most_common())
    say()
    summary = (
        f"{count_text(len(rows), 'tensor')}, {count_text(elements, 'element')}, {size_text(total_bytes)}"
    )
    say(f"{checkpoint.format}: {summary}" + (f" ({shares})" if shares else ""))


def _show_one(checkpoint: Checkpoint, name: str, part: str | None, stats: bool, json: bool) -> None:
    import numpy as np

    from tfio.checkpoint.dtypes import is_added, is_float

    if name not in checkpoint and name in checkpoint.metadata:
        value = checkpoint.metadata[name]
        return say_json({"name": name, "values": _plain(value)}) if json else say(repr(value))
    (row,) = _describe_all(checkpoint, [checkpoint.info(name)], stats)
    try:
        values = checkpoint.slice(name)[_parse_index(part) if part else ...]
    except IndexError as error:
        raise typer.BadParameter(printable(str(error)), param_hint="--slice") from None
    if is_added(values.dtype):
        values = values.astype(np.float32 if is_float(values.dtype) else np.int8)
    if json:
        return say_json({**row, "values": _plain(values.tolist())})
    _say_tensors([row], stats)
    for line in np.array2string(values, separator=", ").split("\n"):
        say(line)


def _parse_index(text: str) -> tuple[Any, ...]:
    index: list[Any] = []
    for part in text.replace(" ", "").removeprefix("[").removesuffix("]").split(","):
        if not re.fullmatch(r"\.\.\.|-?\d+|(-?\d+)?(:(-?\d+)?){1,2}", part):
            raise typer.BadParameter(f"{part!r} is not like 3, 2:8, ::2 or ...", param_hint="--slice")
        if ":" in part:
            index.append(slice(*(int(bound) if bound else None for bound in part.split(":"))))
        else:
            index.append(... if part == "..." else int(part))
    return tuple(index)


def _describe_all(checkpoint: Checkpoint, tensors: list[TensorInfo], stats: bool) -> list[dict[str, Any]]:
    from tfio.checkpoint.dtypes import name_of

    rows: list[dict[str, Any]] = [
        {"name": t.name, "dtype": name_of(t.stored_dtype), "shape": list(t.shape), "bytes": t.nbytes}
        for t in tensors
    ]
    if stats:
        from tfio.checkpoint.measuring import statistics

        measured = statistics(checkpoint, {tensor.name for tensor in tensors})
        for row in rows:
            row["stats"] = _plain(measured[row["name"]]._asdict()) if row["name"] in measured else None
    return rows


def _say_tensors(rows: list[dict[str, Any]], stats: bool) -> None:
    measures = ["min", "max", "mean", "nans", "infs"] if stats else []
    numeric = ["SIZE", *map(str.upper, measures)]
    lines = (
        [row["name"], row["dtype"], row["shape"], size_text(row["bytes"])]
        + [_number((row["stats"] or {}).get(measure)) for measure in measures]
        for row in rows
    )
    say_table(["NAME", "DTYPE", "SHAPE", *numeric], lines, right=numeric)


@app.command()
def verify(url: Url, json: JsonOption = False) -> None:
    """Read a whole checkpoint and check its checksums. Exits with 1 if it is damaged."""
    from tfio.checkpoint.verifying import verify_url
    from tfio.fs.storage import Storage

    with progress("Verifying", None) as advance:
        report = verify_url(Storage(), url, advance)
    if json:
        say_json({"ok": not report.problems, **report._asdict()})
    elif report.problems:
        for problem in report.problems:
            say(problem)
        say(f"DAMAGED: {count_text(len(report.problems), 'problem')}")
    else:
        checked = "all checksums match"
        if report.unchecked:
            checked = f"{report.unchecked:,} without a stored checksum, so only known to be readable"
        tensors = f"{count_text(report.tensors, 'tensor')} in " if report.tensors else ""
        say(f"OK: {tensors}{count_text(report.files, 'file')}, {size_text(report.bytes)}; {checked}")
    if report.problems:
        raise typer.Exit(1)


@app.command()
def diff(
    first: Url,
    second: Url,
    tolerance: Annotated[float, typer.Option(min=0, help="Ignore absolute differences up to this.")] = 0.0,
    values: Annotated[bool, typer.Option(help="Compare values too, not only the headers.")] = True,
    include: Include = None,
    exclude: Exclude = None,
    json: JsonOption = False,
) -> None:
    """Compare the tensors of two checkpoints, of any formats. Exits with 1 if they differ."""
    from tfio.checkpoint import measuring
    from tfio.checkpoint.selection import select

    with _open(first) as a, _open(second) as b:
        names = select({*a, *b, *a.opaque, *b.opaque}, include or (), exclude or ())
        found = measuring.diff(a, b, names, values=values, tolerance=tolerance)
    changed = [_describe_change(change) for change in found.changed]
    opaque = sorted(names & {*a.opaque, *b.opaque})
    if json:
        say_json({"equal": not found, **vars(found), "changed": _plain(changed), "not_compared": opaque})
    else:
        rows = [[name, "only in the first"] for name in found.only_first]
        rows += [[name, "only in the second"] for name in found.only_second]
        rows += [[change["name"], _change_text(change)] for change in changed]
        if rows:
            say_table(["NAME", "DIFFERENCE"], rows)
        counts = [
            f"{found.same:,} same" + ("" if values else " in dtype and shape"),
            f"{len(changed):,} changed",
        ]
        counts += [
            f"{len(found.only_first):,} only in the first",
            f"{len(found.only_second):,} only in the second",
        ]
        say(", ".join(counts + ([f"{len(opaque):,} opaque and not compared"] if opaque else [])))
    if found:
        raise typer.Exit(1)


def _describe_change(change: Change) -> dict[str, Any]:
    from tfio.checkpoint.dtypes import name_of

    return {
        "name": change.first.name,
        "dtypes": [name_of(change.first.dtype), name_of(change.second.dtype)],
        "shapes": [list(change.first.shape), list(change.second.shape)],
        "differing": change.differing,
        "largest_difference": change.largest,
    }


def _change_text(change: dict[str, Any]) -> str:
    parts = [f"{old} -> {new}" for old, new in (change["dtypes"], change["shapes"]) if old != new]
    if change["differing"]:
        elements = count_text(math.prod(change["shapes"][0]), "element")
        parts.append(f"{change['differing']:,} of {elements}")
    if change["largest_difference"]:
        parts.append(f"by up to {_number(change['largest_difference'])}")
    return ", ".join(parts)


@app.command()
def convert(
    source: Url,
    target: Annotated[str, typer.Argument(help="A .safetensors or .npz file, or a TensorFlow prefix.")],
    format: Annotated[
        str | None, typer.Option(help="safetensors, npz or tensorflow; by default, by name.")
    ] = None,
    include: Include = None,
    exclude: Exclude = None,
    strip_prefix: Annotated[str, typer.Option(help="Take this off the start of names.")] = "",
    dtype: Annotated[
        list[str] | None, typer.Option(help="Cast all floats (bfloat16) or one dtype (int64=int32).")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the target if it exists.")] = False,
    json: JsonOption = False,
) -> None:
    """Write a checkpoint's tensors as safetensors, .npz or a TensorFlow checkpoint."""
    from tfio.checkpoint import converting
    from tfio.fs.storage import Storage

    with _open(source) as checkpoint, progress("Converting", None) as advance:
        done = converting.convert(
            checkpoint,
            Storage(),
            target,
            format=format,
            include=include or (),
            exclude=exclude or (),
            strip_prefix=strip_prefix,
            casts=dtype or (),
            overwrite=overwrite,
            on_read=advance,
        )
    size_bytes = sum(tensor.nbytes for tensor in done.tensors)
    if json:
        return say_json({**done._asdict(), "tensors": len(done.tensors), "bytes": size_bytes})
    tensors = count_text(len(done.tensors), "tensor")
    say(f"Wrote {tensors}, {size_text(size_bytes)}, to {', '.join(done.files)}")
    if done.left_out:
        say(f"Left out, as they are not tensors that it can hold: {names_text(done.left_out)}")


def _number(value: object) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _brief(value: object) -> str:
    text = repr(value[:_VALUE_WIDTH] if isinstance(value, str | bytes | list | tuple) else value)
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - 3] + "..."


def _plain(value: Any) -> Any:
    """As strict JSON can hold it: NaN, infinities, complex numbers and bytes become text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
