"""`salvor completions`."""

import click
from click.shell_completion import get_completion_class

from .options import accept_global_options

_SHELLS = {
    name: shell
    for name in ("bash", "fish", "powershell", "zsh")
    if (shell := get_completion_class(name)) is not None
}


@click.command()
@accept_global_options
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completions(ctx: click.Context, shell: str) -> None:
    """Print a completion script for a shell."""
    click.echo(_SHELLS[shell](ctx.find_root().command, {}, "salvor", "_SALVOR_COMPLETE").source())
