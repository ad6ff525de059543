"""`salvor mock-model`."""

import threading
from contextlib import suppress

import click

from . import load_script, serve


@click.command("mock-model")
@click.option("--script", required=True, metavar="FILE", help="A model.json or model-script.json.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The loopback port. By default, any free one.",
)
@click.option(
    "--delay-ms",
    type=click.IntRange(0, 86_400_000),
    default=0,
    metavar="N",
    help="Wait this long before each answer.",
)
def mock_model(script: str, port: int, delay_ms: int) -> None:
    """Serve a scripted model, to test without a key."""

    def announce(number: int) -> None:
        with suppress(BrokenPipeError):  # Whoever waited for `listening` may have stopped reading.
            click.echo(f"request #{number}")

    with serve(load_script(script), port=port, delay_ms=delay_ms, on_request=announce) as url:
        click.echo(f"listening on {url}")
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
