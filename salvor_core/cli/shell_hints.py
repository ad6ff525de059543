"""Commands that are printed for a person to paste into a shell."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ..values import printable
from .options import Options


def holds_secret(store: str) -> bool:
    """Whether a store's URL has a password, or something that may be one."""
    scheme, separator, rest = store.partition("://")
    secret = re.search(r":.*@|[?&;][^=]*(pass|pwd|secret|token|key|sig)[^=]*=", rest, re.I | re.S)
    return bool(separator and secret) and scheme != "sqlite"


def quote(word: str) -> str:
    if printable(word) == word:
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


@dataclass(frozen=True)
class Invocation:
    """The options that this command was given, to be repeated in the commands that it prints."""

    options: Options
    agents: Sequence[str] = ()
    fixture: str | None = None

    @property
    def hides_store(self) -> bool:
        return holds_secret(self.options.store or "")

    def command(self, *words: object, code: bool = True) -> str:
        """A command line for a verb. Pass `code=False` for a verb that takes no `--agent`."""
        options = self.options
        flags = [
            ("--store", None if self.hides_store else options.store),
            ("--app", options.app),
            ("--config", options.config_file),
            *(("--plugin", plugin) for plugin in options.plugins),
            *(("--agent", agent) for agent in self.agents if code),
            ("--fixture", self.fixture if code else None),
        ]
        given = [part for flag, value in flags if value is not None for part in (flag, value)]
        line = " ".join(map(quote, ("salvor", *map(str, words), *given)))
        return f'{line} --store "$SALVOR_STORE"' if self.hides_store else line
