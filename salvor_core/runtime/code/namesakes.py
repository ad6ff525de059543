"""Telling a newer version of a run's code from a *namesake*: other code with the same name.

A factory may build an agent called "support" for each tenant, with that tenant's key. A run of one
must never be resumed with another. Yet a deploy also changes code and keeps its name, and that must
not stop runs. So a run of registered code records nothing about it, while a run of code that was
passed to `start` records this in its head's `code`:

- `bound`: digests of the values in each of the code's variables (see `traits`). Registered code may
  drive the run only if its variables have the same values. An opaque variable cannot show that.
- `home`, for a variable: the module global that holds it, or holds its tool or agent. That global
  counts as the same code in every process and after every deploy, whatever its values are by then.
  A script's globals often depend on its arguments, so there a home only excuses being opaque.
- `traits` and `digest`: the functions in which the code differs from what the starting process has
  registered under its name. Both exist at once, so neither is a newer version of the other.
- `source`: where a flow can be imported from.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ...log import Head, present
from ...specs import Agent, ConfigError
from ...values import Json, brief
from .flow import Flow
from .traits import (
    Piece,
    digest,
    functions_of,
    module_name,
    pieces_of,
    place_of,
    search,
    shown,
    variables_of,
)

Part = tuple[str, object]  # A label, and the flow, agent or tool that it names.

_MOST_RECORDED = 8
_REMEDY = "Drive it where its own code is registered, or pass that code to runtime.lend."


class _Variable(NamedTuple):
    """The plain values that were found in one variable."""

    values: dict[str, str]  # Digests, by the digests of their paths.
    paths: dict[str, str]  # Likewise. They are only for messages, and are not recorded.
    opaque: str | None  # Its type, if it is opaque.


# Each part is read only once. So what it gathers later, such as a cache, is never compared.
_read: WeakKeyDictionary[Any, dict[tuple[str, str], _Variable]] = WeakKeyDictionary()
_described: WeakKeyDictionary[Any, dict[str, list[Json]]] = WeakKeyDictionary()


def distinguish(parts: Iterable[Part], rivals: Callable[[object], list[object]]) -> Json:
    """What a run must record about code that was passed, if anything.

    `rivals` gives the registered code that could take a part's place. For an agent, that may be a
    mapping of tools.
    """
    differing: dict[str, str] = {}
    source, bound = None, []
    for label, code in parts:
        bound += _describe(label, code)
        if isinstance(code, Flow):
            source = _importable_place(code)
        if others := [rival for rival in rivals(code) if not _is_part_of(rival, code)]:
            own = functions_of(label, code)
            for traits in (_functions_of_rival(label, rival) for rival in others):
                differing |= {k: own[k] for k, v in traits.items() if own.get(k, v) != v}
    names = sorted(differing, key=lambda name: (len(name), name))[:_MOST_RECORDED]
    summed = digest([differing[name] for name in names]) if names else None
    return present(source=source, traits=names or None, digest=summed, bound=bound or None) or None


def require_same_code(head: Head, parts: Collection[Part]) -> None:
    """Refuse registered code unless it can be taken for what the run was started with."""
    recorded, traits = head.payload["code"], dict[str, str]()
    for label, code in parts:
        if "traits" in recorded:
            traits |= functions_of(label, code)
        if isinstance(code, Flow) and _is_another_flow(recorded.get("source"), code):
            raise ConfigError(
                f"Run {head.run_id} is a run of {brief(recorded['source'], 200)}, but the flow"
                f" registered as `{code.name}` is {place_of(code.function)}. {_REMEDY}"
            )
    differing, unknown = _compare(recorded, parts)
    if (names := recorded.get("traits")) and (
        digest([traits.get(name) for name in names]) != recorded["digest"]
    ):
        differing += names
    if differing:
        raise ConfigError(
            f"Run {head.run_id} was started with other code than is registered under that name."
            f" They differ in: {_listed(differing)}. {_REMEDY}"
        )
    if unknown:
        raise ConfigError(
            f"Run {head.run_id} was started with code that may not be what is registered under"
            f" that name. They cannot be compared in: {_listed(unknown)}. Pass its own code to"
            " runtime.lend."
        )


def other_values(recorded: Json, parts: Collection[Part]) -> str | None:
    """The variables of this code that are known to hold other values than the recorded ones."""
    return _listed(_compare(recorded or {}, parts)[0]) or None


def holds_values(part: object) -> bool:
    """Whether any variable holds a plain value. If none does, `other_values` finds nothing."""
    return any(variable.values for variable in _variables(part).values())


def why_no_worker_can_have(recorded: Json) -> str | None:
    """Why `require_same_code` would refuse whatever is registered, if it would."""
    bound = (recorded or {}).get("bound", ())
    if names := [_title(each) for each in bound if "opaque" in each and "home" not in each]:
        return (
            f"no worker can take it, because its code is not registered and holds what cannot be"
            f" compared with a worker's: {_listed(names)}. Drive it in the process that started it,"
            " or pass its code to runtime.lend. For new runs, register the program and start that"
        )
    return None


def _compare(recorded: Json, parts: Collection[Part]) -> tuple[list[str], list[str]]:
    """The recorded variables that differ from today's, and those of which that is not known."""
    differing: list[str] = []
    unknown: list[str] = []
    if "bound" not in recorded:
        return differing, unknown
    today = {
        shown(label + piece.name): (piece, _variables(code))
        for label, code in parts
        for piece in pieces_of("", code)
    }
    for entry in recorded["bound"]:
        if entry["in"] not in today:  # That piece has gone, so nothing runs in its place.
            continue
        piece, variables = today[entry["in"]]
        own = variables.get((piece.name, entry["name"]))
        values = dict(pair.split(":") for pair in entry["values"].split())
        # Only paths that both have count, since caches and ledgers grow.
        paths = [own.paths[k] for k, v in values.items() if own and own.values.get(k, v) != v]
        if paths:
            if "script" in entry or not _is_at_home(entry, piece):
                differing.append(shown(f"{entry['in']}.{entry['name']}{paths[0]}"))
        elif (own is None or own.opaque or "opaque" in entry) and not _is_at_home(entry, piece):
            unknown.append(_title(entry))
    return differing, unknown


def _variables(part: object) -> dict[tuple[str, str], _Variable]:
    def read() -> Iterator[tuple[tuple[str, str], _Variable]]:
        for piece in pieces_of("", part):
            for name, value in variables_of(piece).items():
                found = search(value)
                paths = {digest(path)[:6]: path for path in found.values}
                values = {key: digest((path, found.values[path])) for key, path in paths.items()}
                opaque = type(value).__qualname__ if found.opaque else None
                yield (piece.name, shown(name)), _Variable(values, paths, opaque)

    if part not in _read:
        _read[part] = dict(read())
    return _read[part]


def _describe(label: str, part: object) -> list[Json]:
    described = _described.setdefault(part, {})
    if label not in described:
        variables = _variables(part)
        held = [
            (piece, name, variable, _holders(piece, name))
            for piece in pieces_of("", part)
            for name in map(shown, variables_of(piece))
            if (variable := variables.get((piece.name, name))) and any(variable)
        ]
        homes = _homes_of({id(holder) for *_, holders in held for holder in holders})
        described[label] = [
            {"in": shown(label + piece.name), "name": name}
            | {"values": " ".join(map(":".join, variable.values.items()))}
            | present(opaque=variable.opaque)
            | next((homes[id(holder)] for holder in holders if id(holder) in homes), {})
            for piece, name, variable, holders in held
        ]
    return described[label]


def _holders(piece: Piece, name: str) -> list[object]:
    """The objects by which a module's global could lead to a variable, the nearest first."""
    value = variables_of(piece).get(name)
    # Equal text and numbers are often one object, which says nothing about where they came from.
    is_plain = value is None or isinstance(value, str | bytes | int | float | tuple)
    return [*([] if is_plain else [value]), *reversed(piece.owners)]


def _homes_of(wanted: set[int]) -> dict[int, dict[str, Json]]:
    """Which globals these objects are. A module's counts before a script's."""
    homes: dict[int, dict[str, Json]] = {}
    for name, namespace in _namespaces() if wanted else ():
        if not wanted.isdisjoint(map(id, list(namespace.values()))):
            for key, value in list(namespace.items()):
                if id(value) in wanted and "script" in homes.get(id(value), {"script": True}):
                    script = present(script=namespace.get("__name__") == "__main__" or None)
                    homes[id(value)] = {"home": shown(f"{name}:{key}"), **script}
    return homes


def _is_at_home(entry: Json, piece: Piece) -> bool:
    """Whether today's variable is reached from the global that the recorded one was."""
    if "home" not in entry:
        return False
    module, _, name = entry["home"].rpartition(":")
    holders = _holders(piece, entry["name"])
    for home in (space.get(name) for each, space in _namespaces() if each == module):
        # A run on an older definition has an agent of its own, made of today's tools.
        if any(home is holder for holder in holders) or (
            home is not None and any(piece.code is own.code for own in pieces_of("", home))
        ):
            return True
    return False


def _namespaces() -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in sys.stdlib_module_names:
            try:  # Not `vars`, which would make a lazy module load.
                namespace = object.__getattribute__(module, "__dict__")
            except AttributeError:
                continue
            yield module_name(namespace), namespace


def _title(entry: Json) -> str:
    return f"{entry['in']}.{entry['name']}" + (f" ({entry['opaque']})" if "opaque" in entry else "")


def _listed(names: Iterable[str]) -> str:
    return brief(", ".join(names), 250)


def _functions_of_rival(label: str, rival: object) -> dict[str, str]:
    if not isinstance(rival, Mapping):
        return functions_of(label, rival)
    found = (functions_of(f"{label} tool {name}", tool) for name, tool in rival.items())
    return {name: value for traits in found for name, value in traits.items()}


def _is_part_of(rival: object, code: object) -> bool:
    if isinstance(rival, Mapping) and isinstance(code, Agent):
        return all(code.tools[name] is tool for name, tool in rival.items())
    return rival is code


def _is_another_flow(source: str | None, flow: Flow[Any]) -> bool:
    """Whether the recorded function is still in its module, so that it was not moved to here."""
    if source is None:
        return False
    module, _, name = source.partition(":")
    other = getattr(sys.modules.get(module), name, None)
    return (
        isinstance(other, Flow)
        and other.name == flow.name
        and getattr(flow, "__module__", None) != module
        and _body_of(other) != _body_of(flow)
    )


def _body_of(flow: Flow[Any]) -> list[str]:
    return [value for name, value in functions_of("", flow).items() if " body of " in name]


def _importable_place(flow: Flow[Any]) -> str | None:
    module, name = getattr(flow, "__module__", "__main__"), getattr(flow, "__qualname__", "")
    is_there = module != "__main__" and getattr(sys.modules.get(module), name, None) is flow
    return f"{module}:{name}" if is_there else None
