"""A program's input on its way into the log: as it was given, or refused by name."""

from typing import Any

from ...specs import Agent
from ...values import Json, Typed, to_input, to_json
from ..code.flow import Flow

_ANY: Typed[Any] = Typed(Any)


def accept_input(target: object, given: object) -> Json:
    """The JSON to record as the input of an agent, a graph or a flow."""
    if isinstance(target, Agent):
        return to_json(given)  # A model is shown what the value writes, and no more.
    if not isinstance(target, Flow):
        return to_input(given, "the graph's input")
    if output := target.output_type():
        output.refuse_secrets(f"the output of flow `{target.name}`")
    subject, typed = f"the input of flow `{target.name}`", target.input_type()
    return typed.accept(given, subject) if typed else to_input(given, subject)


def accept_state(flow: Flow[Any], given: object) -> Json:
    """The JSON to record for `continue_as_new`. What a flow forgets, it may do again."""
    subject, typed = f"the state of flow `{flow.name}`", flow.input_type()
    state = (typed or _ANY).accept(given, subject)
    check_state(flow, state)
    return state


def check_state(flow: Flow[Any], state: Json) -> None:
    """Refuse any key that the flow's input type would drop."""
    if (typed := flow.input_type()) is not None:
        typed.check_names(state, True, f"the state of flow `{flow.name}`")
