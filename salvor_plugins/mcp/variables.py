"""`${VAR}` in a server's settings, in the spellings that MCP clients and editors use."""

import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from salvor_core.specs import ConfigError
from salvor_core.toolkit import brief

_REFERENCE = re.compile(
    r"\$\{(?P<name>(?:env|input|command|config):[^{}:]+|[A-Za-z_]\w*|/)"
    r"(?::-(?P<default>(?:[^{}]|\{[^{}]*\})*))?\}",
    re.ASCII,
)


class Variables(NamedTuple):
    """What references stand for. `given` has the values that are not from the environment."""

    given: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of_editor(cls, workspace: str, input_defaults: Mapping[str, str]) -> "Variables":
        given = {
            "workspaceFolder": workspace,
            "workspaceFolderBasename": os.path.basename(workspace),
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        inputs = {f"input:{name}": value for name, value in input_defaults.items()}
        return cls(tuple((given | inputs).items()))

    def expand(self, text: str, place: str, hide: Callable[[str], object]) -> str:
        """Replace each reference once. `hide` is told every value that the environment gave."""

        def value_of(reference: re.Match[str]) -> str:
            name, default = reference["name"], reference["default"]
            given = dict(self.given).get(name)
            if given is not None and not name.startswith("input:"):
                return given
            variable = _variable_for(name, place)
            value = os.environ.get(variable)
            if value or (value is not None and default is None):
                hide(value)
                return value
            if default is not None:
                return self.expand(default, place, hide)
            if given is not None:
                return given
            raise ConfigError(
                f"{place} needs the environment variable {brief(variable)}, which is not set"
            )

        return _REFERENCE.sub(value_of, text)


def has_reference(text: str) -> bool:
    return _REFERENCE.search(text) is not None


def _variable_for(name: str, place: str) -> str:
    kind, _, rest = name.rpartition(":")
    if kind == "input":  # An editor would prompt for it, but a worker has nobody to ask.
        return "SALVOR_INPUT_" + re.sub(r"\W", "_", rest, flags=re.ASCII).upper()
    if kind not in ("", "env"):
        raise ConfigError(
            f"{place} has `${{{brief(name)}}}`, which only an editor can fill in; use `${{VAR}}`"
        )
    return rest
