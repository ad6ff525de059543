"""The `salvor` command, and what a plugin's own commands are built from.

@click.command()
@global_options
async def count(options: Options) -> None:
    async with open_runtime(options) as runtime:
        echo(str(len(await runtime.list())))
"""

from .execution import run_async
from .group import main
from .inputs import agents_option, concurrency_option, json_option, label_option, read_json
from .options import Options, global_options
from .output import echo, echo_json, echo_table, note
from .runtimes import NoStore, load_runtime, open_runtime

__all__ = [
    "NoStore",
    "Options",
    "agents_option",
    "concurrency_option",
    "echo",
    "echo_json",
    "echo_table",
    "global_options",
    "json_option",
    "label_option",
    "load_runtime",
    "main",
    "note",
    "open_runtime",
    "read_json",
    "run_async",
]
