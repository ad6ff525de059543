"""An approver sees the arguments as the tool will get them."""

import math
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Annotated

from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    PlainSerializer,
    RootModel,
    SecretStr,
    computed_field,
)

from salvor_core import ToolCall, tool


class Payee(BaseModel):
    iban: Annotated[str, AfterValidator(str.upper), PlainSerializer(lambda iban: "…")]
    live: bool = Field(True, exclude=True)
    limit: int = Field(1, validation_alias=AliasChoices("max", "top"), serialization_alias="LIMIT")
    city: str = Field("Oslo", validation_alias=AliasPath("address", "city"))

    @computed_field
    def country(self) -> str:
        return self.iban[:2]


def test_defaults_are_filled_in_validators_applied_and_ignored_keys_left_out():
    @tool
    def pay(
        to: RootModel[list[Payee]], cents: int, call: ToolCall, on: date = date(2030, 1, 2)
    ): ...

    shown = pay.arguments({"note": 1, "cents": 5.0, "to": [{"iban": "no1", "top": 3, "note": 1}]})
    payee = {"iban": "NO1", "live": True, "top": 3, "address": {"city": "Oslo"}}
    assert repr(shown) == repr({"to": [payee], "cents": 5, "on": "2030-01-02"})
    assert pay.arguments(shown) == shown


def test_an_aliased_parameter_is_shown_as_input_spells_it():
    @tool
    def send(sender: str = Field("us", alias="from"), **fees: Decimal): ...

    assert send.arguments(None) == {"from": "us"}
    assert send.arguments({"wire": 1, "from": "me"}) == {"from": "me", "wire": "1"}


def test_fixed_keywords_secrets_and_defaults_that_are_not_json_are_left_out():
    hidden, session = SecretStr("made-up"), object()

    def send(to: str, key: str, token=hidden, session=session, cap: float = math.inf): ...

    assert tool(partial(send, key="made-up"), name="send").arguments({"to": "a"}) == {"to": "a"}


def test_a_whole_input_is_shown_whole():
    @tool
    def tag(groups: dict[int, set[str]] | None = None, /): ...

    assert tag.arguments({"2": ["b", "a", "b"]}) == {"2": ["a", "b"]}
    assert tag.arguments(None) is None
