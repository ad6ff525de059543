"""The literals here enter agent hashes. If one changes, so do users' agents."""

from __future__ import annotations

from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from salvor_core import Agent, ToolCall, tool


class Address(BaseModel):
    """Where to."""

    city: str


@tool(effect="idempotent")
def ship(
    order_id: str,
    to: Address,
    call: ToolCall[int],
    boxes: Annotated[int, Field(ge=1, description="How many.")] = 1,
    speed: Literal["slow", "fast"] = "slow",
    note: str | None = None,
    day: date = date.today(),  # noqa: B008
) -> str:
    """Ship an order.

    Only once it is paid:
      - by card

    Args:
        order_id: As printed
            on the receipt.
        to: The customer's address.
        boxes: Gives way to the field's own description.

    Returns:
        The tracking number.
    """


def test_the_definition_of_a_function_tool_is_pinned():
    assert ship.definition() == {
        "name": "ship",
        "effect": "idempotent",
        "description": "Ship an order.\n\nOnly once it is paid:\n  - by card",
        "input_schema": {
            "type": "object",
            "required": ["order_id", "to"],
            "properties": {
                "order_id": {"type": "string", "description": "As printed\non the receipt."},
                "to": {
                    "type": "object",
                    "description": "The customer's address.",
                    "properties": {"city": {"type": "string"}},
                    "required": ["city"],
                },
                "boxes": {
                    "type": "integer",
                    "minimum": 1,
                    "default": 1,
                    "description": "How many.",
                },
                "speed": {"type": "string", "enum": ["fast", "slow"], "default": "slow"},
                "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
                "day": {"type": "string", "format": "date"},
            },
        },
    }
    assert Agent("m", tools=[ship], output_type=Address).hash == (
        "sha256:a507acdd5f67ed578ff3fcde62a9b52f1cca63004db5a1ddaac7b71b735b2d9c"
    )


@pytest.mark.parametrize("indent", ["", "    ", "\t"])
@pytest.mark.parametrize(
    ("doc", "description"),
    [
        ("Pay.\n\nArgs:\n    cents (int): How much.\n", "Pay."),
        ("\nPay.  \n  \nParameters\n----------\ncents : int\n    How much.\n", "Pay."),
        ("Pay.\n\n:param cents: How much.\n", "Pay."),
        ("Args:\n    cents: How much.\n", ""),
    ],
)
def test_docstring_styles_agree_whether_or_not_python_strips_their_indent(doc, description, indent):
    def pay(cents: int): ...

    pay.__doc__ = doc.replace("\n", "\n" + indent)
    assert tool(pay).description == description
    assert tool(pay).input_schema["properties"] == {
        "cents": {"type": "integer", "description": "How much."}
    }


@pytest.mark.parametrize(
    "doc",
    [
        "Pay.\n\nArgs:\n    no colon here",
        "Pay.\n\n:smile: is text.\n@team too.",
        "Pay.\n\nNote: only on weekdays.\n\nNever twice.",
    ],
)
def test_a_docstring_in_no_style_keeps_its_text(doc):
    def pay(): ...

    pay.__doc__ = doc
    assert tool(pay).description == doc
