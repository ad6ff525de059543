"""A program's input on its way into the log: as it was given, or refused by name."""

from ...specs import Agent
from ...values import Json, to_input, to_json
from ..code.flow import Flow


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
