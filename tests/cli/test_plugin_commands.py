COUNT = """
import click
from salvor_core import hookimpl
from salvor_core.cli import echo, global_options, open_runtime

@click.command(NAME)
@global_options
async def count(options):
    "Count the runs."
    async with open_runtime(options) as runtime:
        echo(f"{len(await runtime.list())} run(s)")

@hookimpl
def salvor_commands():
    open("asked", "w").close()
    return [count]
"""
BROKEN = "from salvor_core import hookimpl\n@hookimpl\ndef salvor_commands(): raise OSError('oops')"


def offering(salvor, file, name):
    return "--plugin", salvor.write(file, COUNT.replace("NAME", repr(name)))


def test_a_plugin_s_command_takes_global_options_on_either_side(salvor, ticket):
    plugin = offering(salvor, "counting.py", "count")
    salvor("list", *plugin)
    assert not (salvor.folder / "asked").exists()
    assert salvor(*plugin, "count").stdout == salvor("count", *plugin).stdout == "1 run(s)\n"
    assert "no store at other.db" in salvor.refusal("--store", "other.db", "count", *plugin)
    assert "Count the runs." in salvor("--help", *plugin).stdout


def test_broken_and_clashing_commands_leave_the_others_working(salvor, ticket):
    plugins = (
        *("--plugin", salvor.write("broken.py", BROKEN)),
        *offering(salvor, "one.py", "tally"),
        *offering(salvor, "two.py", "tally"),
        *offering(salvor, "hidden.py", "list"),
        *offering(salvor, "sound.py", "count"),
    )
    assert salvor("count", *plugins).stdout == "1 run(s)\n"
    assert salvor("list", *plugins).stdout.startswith("RUN ID")
    assert "count" in salvor(*plugins, "--help").stdout
    assert "both one.py and two.py" in salvor.refusal("tally", *plugins)
    assert "OSError: oops" in salvor.refusal("absent", *plugins, code=2)
    listing = salvor("plugins", *plugins).stdout
    assert "BROKEN: salvor_commands: OSError: oops" in listing
    assert listing.count("CLASH: ") == 2 and "hidden by the built-in" in listing
    assert "refund_tools (salvor-refund-tools 0.1.0)\n  tools: find_order," in listing
