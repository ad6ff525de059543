"""Which agent a handoff's name stands for."""

from collections.abc import Callable
from typing import Any

from ...specs import Agent
from ...values import InvalidValue


def agents_in_reach(
    first: Agent[Any], look_up: Callable[[str], Agent[Any] | None]
) -> dict[str | None, Agent[Any]]:
    """`first`, and every agent that its conversation can be handed to, by name.

    An agent that is given as an object comes before a registered one, so that a name leads back to
    the same tenant's agent when a factory has built them.
    """
    found: dict[str | None, Agent[Any]] = {first.name: first}
    agents, names = [first], list[str]()
    while agents or names:
        if not agents:
            if (name := names.pop()) not in found and (agent := look_up(name)) is not None:
                agents.append(found.setdefault(name, agent))
            continue
        for target in agents.pop().handoff_targets():
            if isinstance(target, str):
                names.append(target)
            elif target.name not in found:
                agents.append(found.setdefault(target.name, target))
            elif found[target.name].hash != target.hash:
                raise InvalidValue(
                    f"the handoffs of {first!r} lead to two agents named `{target.name}`. Give each"
                    " a name of its own; to hand back to an earlier agent, list its name"
                )
    return found
