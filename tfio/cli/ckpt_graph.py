"""`tfio ckpt graph`: what is in a SavedModel or a `.meta` file."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfio.cli.output import JsonOption, say, say_json, say_table

if TYPE_CHECKING:
    from tfio.checkpoint.graph import Graph

Report = dict[str, Any]

_VALUE_WIDTH = 200


def graph(
    url: Annotated[str, typer.Argument(help="A SavedModel, a .meta file, its checkpoint, or a run.")],
    name: Annotated[str | None, typer.Argument(help="An operation to show, with its attributes.")] = None,
    operations: Annotated[bool, typer.Option("--operations", "--ops", help="List every operation.")] = False,
    functions: Annotated[bool, typer.Option("--functions", help="List the functions.")] = False,
    signatures: Annotated[bool, typer.Option("--signatures", help="List the signatures alone.")] = False,
    json: JsonOption = False,
) -> None:
    """Show a TensorFlow graph: by default its signatures, and how often each kind of operation occurs."""
    from tfio.checkpoint.graph import read_graphs
    from tfio.fs.entry import redact
    from tfio.fs.storage import Storage

    reports = [_report(each, name, operations, functions, signatures) for each in read_graphs(Storage(), url)]
    if name is not None and not any(report["found"] for report in reports):
        raise LookupError(f"{redact(url)} has no operation {name!r}; --operations lists them")
    if json:
        return say_json({"graphs": reports})
    for report in reports:
        counts = f"{report['operation_count']} operations, {report['function_count']} functions"
        tags = ", ".join(report["tags"]) or "none"
        say(f"TensorFlow {report['tensorflow_version'] or '?'}; tags: {tags}; {counts}")
        for section, say_section in _SECTIONS.items():
            if report.get(section):
                say()
                say_section(report[section])


def _report(graph: Graph, name: str | None, operations: bool, functions: bool, signatures: bool) -> Report:
    all_operations, all_functions = graph.operations(), graph.functions()
    report: Report = {"tags": graph.tags, "tensorflow_version": graph.tensorflow_version}
    report |= {"operation_count": len(all_operations), "function_count": len(all_functions)}
    summary = name is None and not (operations or functions or signatures)
    if name is not None:
        report["found"] = [{**found._asdict(), "attributes": attrs} for found, attrs in graph.find(name)]
    if signatures or summary:
        report["signatures"] = [
            {
                **signature._asdict(),
                "inputs": {key: port._asdict() for key, port in signature.inputs.items()},
                "outputs": {key: port._asdict() for key, port in signature.outputs.items()},
            }
            for signature in graph.signatures()
        ]
    if functions:
        report["functions"] = [function._asdict() for function in all_functions]
    if operations:
        report["operations"] = [operation._asdict() for operation in all_operations]
    if summary:
        report["kinds"] = dict(Counter(operation.op for operation in all_operations).most_common())
    return report


def _say_found(found: list[Report]) -> None:
    for each in found:
        say(
            f"{each['name']}: {each['op']}"
            + (f", in function {each['function']}" if each["function"] else "")
        )
        details = {"inputs": ", ".join(each["inputs"]), "device": each["device"]}
        for key, value in (*((k, v) for k, v in details.items() if v), *each["attributes"].items()):
            text = str(value)
            say(f"  {key}: {text[:_VALUE_WIDTH]}{'...' if len(text) > _VALUE_WIDTH else ''}")


def _shape_text(shape: list[int | None] | None) -> str:
    return "?" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def _say_signatures(signatures: list[Report]) -> None:
    rows = [
        [signature["name"], side[:-1], key, port["dtype"], _shape_text(port["shape"]), port["tensor"]]
        for signature in signatures
        for side in ("inputs", "outputs")
        for key, port in signature[side].items()
    ]
    say_table(["SIGNATURE", "SIDE", "NAME", "DTYPE", "SHAPE", "TENSOR"], rows)


def _say_functions(functions: list[Report]) -> None:
    def spell(arguments: dict[str, str]) -> str:
        return ", ".join(f"{name}: {dtype}" for name, dtype in arguments.items())

    rows = [
        [f["name"], f["operations"], f"({spell(f['inputs'])}) -> ({spell(f['outputs'])})"] for f in functions
    ]
    say_table(["FUNCTION", "OPERATIONS", "ARGUMENTS"], rows, right={"OPERATIONS"})


def _say_operations(operations: list[Report]) -> None:
    rows = [
        [each["function"] or "-", each["name"], each["op"], ", ".join(each["inputs"])] for each in operations
    ]
    say_table(["FUNCTION", "NAME", "OP", "INPUTS"], rows)


def _say_kinds(kinds: dict[str, int]) -> None:
    say_table(["OP", "COUNT"], list(kinds.items()), right={"COUNT"})


_SECTIONS: dict[str, Any] = {
    "found": _say_found,
    "signatures": _say_signatures,
    "functions": _say_functions,
    "operations": _say_operations,
    "kinds": _say_kinds,
}
