import functools
import inspect
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Optional

import pytest
from pydantic import Field

from salvor_core import NOT_PERFORMED, ToolCall, tool
from salvor_core.values import InvalidValue

CALL = ToolCall(idempotency_key="k", deps="pool")


async def use(tool, input):
    result = tool.bind(input)(CALL)
    return await result if inspect.isawaitable(result) else result


def refund(order_id: str, cents: int = 100):
    """Refund an order."""
    return order_id, cents


@dataclass
class Line:
    day: date
    count: int = 1


async def test_a_bare_tool_is_a_write_and_still_a_function():
    made = tool(refund)
    assert (made.name, made.effect, made.output_schema) == ("refund", "write", None)
    assert (made.__name__, made.__doc__) == ("refund", "Refund an order.")
    assert inspect.signature(made) == inspect.signature(refund)
    assert made("A1", cents=5) == ("A1", 5)
    assert made.threaded
    assert await use(made, {"order_id": "A1", "other": 1}) == ("A1", 100)


def test_options_reach_the_tool():
    made = tool(
        effect="read", name="a-b", description="", timeout=1.5, retries=0, output_schema={}
    )(refund)
    assert (made.name, made.effect, made.description) == ("a-b", "read", "")
    assert (made.timeout, made.retries, made.output_schema) == (1.5, 0, {})
    assert tool(refund, settle_after=0).settle_after == 0


async def test_input_becomes_the_annotated_types():
    @tool
    async def ship(lines: list[Line], model_config: int, schema: str, _x: bool = False):
        return lines, model_config, schema, _x

    input = {"lines": [{"day": "2030-01-02"}], "model_config": 5.0, "schema": "s", "_x": True}
    assert repr(await use(ship, input)) == repr(([Line(date(2030, 1, 2))], 5, "s", True))


def test_bad_input_gets_every_problem_with_its_place():
    with pytest.raises(InvalidValue) as caught:
        tool(refund).bind({"cents": "5"})
    assert str(caught.value) == (
        "input for tool `refund` does not match its schema: $.order_id: Field required;"
        ' $.cents: Input should be a valid integer, got "5"'
    )
    with pytest.raises(InvalidValue, match="should be an object"):
        tool(refund).bind("A1")


async def test_null_is_an_empty_object_and_no_parameters_accept_anything():
    assert await use(tool(lambda n=1: n, name="f"), None) == 1
    assert await use(tool(lambda: 2, name="f"), ["anything"]) == 2


async def test_a_positional_only_parameter_receives_the_whole_input():
    @tool
    def double(item: int, call: ToolCall, /):
        return item * 2, call

    assert await use(double, 4) == (8, CALL)
    assert double.input_schema == {"type": "integer"}


async def test_kwargs_take_the_rest_but_never_the_call():
    @tool
    def tag(name: str, call: ToolCall, **others: int):
        return name, call, others

    assert await use(tag, {"name": "a", "call": "forged", "x": 1}) == ("a", CALL, {"x": 1})
    assert tag.input_schema["additionalProperties"] == {"type": "integer"}
    with pytest.raises(InvalidValue, match=r"\$\.x"):
        tag.bind({"name": "a", "x": "y"})


@pytest.mark.parametrize(
    "annotation",
    [
        *(ToolCall, ToolCall[str], ToolCall | None, Optional[ToolCall[str]]),  # noqa: UP045
        *("ToolCall", "ToolCall[Unimported]", "Optional[ToolCall[Unimported]]"),
    ],
)
async def test_a_parameter_annotated_tool_call_receives_the_call(annotation):
    @tool
    def look(context: annotation):
        return context

    assert await use(look, {"context": 1}) is CALL
    assert look.input_schema == {"type": "object", "properties": {}}


async def test_the_function_gets_its_own_input_and_python_s_own_default():
    shared = []

    @tool
    def grow(data, seen: list = shared):
        data["items"].append(1)
        return seen

    input = {"data": {"items": []}}
    assert await use(grow, input) is shared
    assert input == {"data": {"items": []}}


async def test_a_field_may_stand_as_a_default():
    @tool
    def page(size: int = Field(gt=0), start: int = Field(3), n: Annotated[int, Field(le=2)] = 1):
        return size, start, n

    assert await use(page, {"size": 2}) == (2, 3, 1)
    assert page.input_schema["required"] == ["size"]
    with pytest.raises(InvalidValue, match=r"greater than 0.*less than or equal to 2"):
        page.bind({"size": 0, "n": 3})


class Desk:
    def __init__(self, city):
        self.city = city

    def greet(self, name: str, **rest):
        """Say hello."""
        return self.city, name

    async def __call__(self, name: str):
        """Say hello."""
        return self.city, name

    @tool(approval=lambda self, name: name == self.city)
    def wave(self, name: str):
        """Say hello."""
        return self.city, name

    @wave.reconcile
    def find_wave(self, name):
        return self.city


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


async def greet(name: str, city: str = "Oslo"):
    """Say hello."""
    return city, name


@pytest.mark.parametrize(
    ("made", "name"),
    [
        (tool(Desk("Oslo").greet), "greet"),
        (tool(Desk("Oslo")), "Desk"),
        (Desk("Oslo").wave, "wave"),
        (tool(functools.partial(Desk.greet, Desk("Oslo"))), "greet"),
        (tool(logged(greet)), "greet"),
        (tool(tool(greet), name="again"), "again"),
    ],
)
async def test_any_callable_can_be_a_tool(made, name):
    assert (made.name, made.description) == (name, "Say hello.")
    assert made.input_schema["required"] == ["name"]
    assert await use(made, {"name": "A", "self": 1}) == ("Oslo", "A")


async def test_what_a_partial_fixed_is_neither_shown_nor_overridden():
    made = tool(functools.partial(greet, city="secret"))
    assert "secret" not in str(made.definition())
    assert await use(made, {"name": "A", "city": "Rome"}) == ("secret", "A")


async def test_a_tool_in_a_class_body_binds_its_companions_too():
    oslo, rome = Desk("Oslo").wave, Desk("Rome").wave
    assert [await t.needs_approval({"name": "Oslo"}, CALL) for t in (oslo, rome)] == [True, False]
    assert await rome.probe({"name": "A"}, CALL) == "Rome"
    with pytest.raises(InvalidValue, match="take it from an instance"):
        Desk.wave.bind({})


async def test_postponed_hints_may_name_local_classes():
    @dataclass
    class Local:
        n: int

    def make():
        @tool
        def take(items: "list[Local]") -> "Unimported":  # noqa: F821
            return items

        return take

    assert await use(make(), {"items": [{"n": 1}]}) == [Local(1)]


def test_a_hint_that_cannot_be_resolved_names_its_parameter():
    @tool
    def take(item: "Unimported"): ...  # noqa: F821

    with pytest.raises(InvalidValue, match=r"`item` of tool `take`.*'Unimported' is not defined"):
        take.bind({})


async def test_a_predicate_gets_the_arguments_it_names_with_their_defaults():
    async def by_desk(order_id, context: ToolCall):
        return context.deps == order_id

    for predicate, asked, not_asked in [
        (lambda cents: cents >= 100, {}, {"cents": 5}),
        (lambda **all: all == {"order_id": "A1", "cents": 100}, {}, {"cents": 5}),
        (by_desk, {"order_id": "pool"}, {}),
        (lambda order_id, call: by_desk(order_id, call), {"order_id": "pool"}, {}),
    ]:
        made = tool(refund, approval=predicate)
        assert made.asks_approval
        assert await made.needs_approval({"order_id": "A1"} | asked, CALL) is True
        assert await made.needs_approval({"order_id": "A1"} | not_asked, CALL) is False
    assert await tool(refund, approval=True).needs_approval({}, CALL)
    assert not tool(refund, approval=False).asks_approval


async def test_a_predicate_sees_the_default_of_a_field():
    @tool(approval=lambda cents: cents == 7)
    def pay(cents: int = Field(7)): ...

    assert await pay.needs_approval({}, CALL)


async def test_a_sync_probe_runs_on_a_thread_and_stays_a_function():
    @tool
    def pay(line: Line, /): ...

    assert not pay.reconciles

    @pay.reconcile
    def find(paid, call: ToolCall):
        on_thread = threading.current_thread() is not threading.main_thread()
        return (paid, call) if on_thread else NOT_PERFORMED

    assert pay.reconciles
    assert await pay.probe({"day": "2030-01-02"}, CALL) == (Line(date(2030, 1, 2)), CALL)
    assert find(None, CALL) is NOT_PERFORMED


def test_a_key_comes_from_a_path_or_a_function():
    assert tool(refund).declared_key({"order_id": "A1"}) is None
    by_path = tool(refund, idempotency_key="a.b")
    keys = [by_path.declared_key({"a": {"b": value}}) for value in ("v1.0", 5, 5.0, 5.5)]
    assert keys == ["refund:v1.0", "refund:5", "refund:5", "refund:5.5"]
    by_function = tool(refund, idempotency_key=lambda order_id, cents: f"{order_id}/{cents}")
    assert by_function.declared_key({"order_id": "A1"}) == "A1/100"


@pytest.mark.parametrize("key", ["missing", lambda: None, lambda: "", lambda: 1 / 0])
def test_a_call_with_no_usable_key_is_refused(key):
    with pytest.raises(InvalidValue, match="tool `refund`"):
        tool(refund, idempotency_key=key).declared_key({"order_id": "A1"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effect": "delete"}, "effect must be"),
        ({"efect": "read"}, "`efect` is not an option"),
        ({"retries": 1}, "a write is never retried"),
        ({"effect": "read", "retries": -1}, "retries must be"),
        ({"effect": "read", "idempotency_key": "id"}, "a read has no idempotency key"),
        ({"effect": "idempotent", "settle_after": 1}, "only a write"),
        *[({"name": name}, "a name is 1 to 64") for name in ("", "a.b", "é", "a\n", "a" * 65)],
        *[({"timeout": value}, "timeout must be") for value in (0, True, "5", float("nan"))],
        ({"approval": "yes"}, "approval must be"),
        ({"approval": lambda amount: True}, "takes `amount`.*`order_id`, `cents`"),
        ({"idempotency_key": "a..b"}, "empty segment"),
        ({"output_schema": {"type": "text"}}, "not valid JSON Schema"),
    ],
)
def test_a_bad_option_is_refused_at_decoration(options, message):
    with pytest.raises(InvalidValue, match=message):
        tool(**options)(refund)


def test_a_function_that_cannot_be_a_tool_is_refused_at_decoration():
    async def stream():
        yield

    for function, message in [
        (stream, "generator"),
        (lambda: (yield), "generator"),
        (lambda *items: 0, r"\*items"),
        (lambda a, b, /: 0, "nothing for `b`"),
        (lambda a, /, b: 0, "nothing for `b`"),
        ("read", 'effect="read"'),
    ]:
        with pytest.raises(InvalidValue, match=message):
            tool(function, name="f")
    with pytest.raises(InvalidValue, match="only a write"):
        tool(refund, effect="read").reconcile(refund)


def test_a_plain_tool_loads_no_heavy_library():
    program = '''
import sys
from salvor_core import ToolCall, tool
@tool
def pay(cents: int, notes: list[str] | None = None):
    """Pay."""
    return cents
pay.definition()
print(pay.bind({"cents": 5.0})(ToolCall()), {"pydantic", "anyio", "jsonschema"} & {*sys.modules})
'''
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "5 set()\n"


def test_type_checkers_see_the_function_through_the_tool(tmp_path):
    program = """
from salvor_core import Tool, tool
@tool
def bare(n: int) -> str: return ""
@tool(effect="read")
async def read(n: int) -> int: return n
class Desk:
    @tool
    def wave(self, n: int) -> str: return ""
async def main() -> tuple[str, int, str, Tool]:
    bare("wrong")
    return bare(1), await read(n=1), Desk().wave(1), read
"""
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    command = [sys.executable, "-m", "mypy", "--config-file=", *options, "-c", program]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["11"], (
        report
    )
