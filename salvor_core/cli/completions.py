"""`salvor completions`."""

import click
from click.shell_completion import get_completion_class

from .options import accept_global_options

_SHELLS = {
    name: shell
    for name in ("bash", "fish", "powershell", "zsh")
    if (shell := get_completion_class(name)) is not None
}

# click has no script for elvish, so this one asks for bash's answers: lines of `type,value`.
_ELVISH = r"""use re
use str
set edit:completion:arg-completer[salvor] = {|@words|
    tmp E:_SALVOR_COMPLETE = bash_complete
    tmp E:COMP_CWORD = (to-string (- (count $words) 1))
    tmp E:COMP_WORDS = (each {|w| put '"'(re:replace '["\\]' '\$0' $w)'"' } $words | str:join ' ')
    e:salvor | from-lines | each {|line|
        if (str:has-prefix $line 'plain,') {
            str:trim-prefix $line 'plain,'
        } elif (!=s $line '') {
            edit:complete-filename $words[-1]
        }
    }
}"""


@click.command()
@accept_global_options
@click.argument("shell", type=click.Choice(sorted([*_SHELLS, "elvish"])))
@click.pass_context
def completions(ctx: click.Context, shell: str) -> None:
    """Print a completion script for a shell."""
    if shell == "elvish":
        click.echo(_ELVISH)
        return
    click.echo(_SHELLS[shell](ctx.find_root().command, {}, "salvor", "_SALVOR_COMPLETE").source())
