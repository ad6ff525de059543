"""`salvor graph`."""

from typing import Any

import click

from ..graph import InvalidGraph, graph_schema, to_mermaid
from ..journal import WrongState
from ..log import project_graph
from ..specs import StoreError
from ..values import printable
from .inputs import FILE, agents_option, json_option, names_file, read_graph
from .options import Options, accept_global_options, global_options
from .output import complain, echo, echo_json
from .runtimes import load_runtime, open_runtime
from .shell_hints import Invocation
from .starting import Start, start_options


@click.group()
@accept_global_options
def graph() -> None:
    """Run, check and draw graph documents."""


@graph.command()
@global_options
@click.argument("file", type=FILE)
@agents_option
@start_options
async def run(options: Options, file: str, agents: tuple[str, ...], **flags: Any) -> None:
    """Start the graph in FILE."""
    start, document = Start(**flags), read_graph(file)
    input = start.read_input()
    async with load_runtime(options, agents=agents) as runtime:
        await start.go(runtime, Invocation(options, agents), document, input)


@graph.command()
@accept_global_options
@click.argument("file", type=FILE)
@json_option
def validate(file: str, as_json: bool) -> None:
    """Report everything that is wrong with the graph in FILE."""
    try:
        document = read_graph(file)
    except InvalidGraph as invalid:
        if as_json:
            echo_json({"valid": False, "errors": invalid.errors})
        else:
            for finding in invalid.errors:
                complain(InvalidGraph([finding], file))
        raise click.exceptions.Exit(1) from None
    shape, warnings = document.summary, document.warnings
    if as_json:
        echo_json({"valid": True, "graph": document.hash, "summary": shape, "warnings": warnings})
        return
    for finding in warnings:
        complain(f"{file}: warning: {finding['message']}")
    echo(f"graph ok: {shape['node_count']} node(s), {shape['edge_count']} edge(s)")
    for end in ("entry", "terminal"):
        echo(f"{end}: {', '.join(map(printable, shape[f'{end}_nodes']))}")


@graph.command()
@accept_global_options
@json_option
def schema(as_json: bool) -> None:
    """Print the JSON Schema of graph documents."""
    echo_json(graph_schema())


@graph.command()
@global_options
@click.argument("subject", type=FILE, metavar="FILE|RUN_ID")
@json_option
async def draw(options: Options, subject: str, as_json: bool) -> None:
    """Write a Mermaid chart of a document, or of a run with its progress."""
    if names_file(subject):
        chart = to_mermaid(read_graph(subject))
    else:
        async with open_runtime(options) as runtime:
            progress = project_graph(await runtime.history(subject))
            if (digest := progress["graph_hash"]) is None:
                raise WrongState(f"Run {subject} is not a graph run, so there is nothing to draw.")
            if (document := await runtime.graph(digest)) is None:
                raise StoreError(f"The store does not hold {digest}, the graph of this run.")
        chart = to_mermaid(document, progress)
    if as_json:
        echo_json({"mermaid": chart})
    else:
        echo(chart.rstrip())
