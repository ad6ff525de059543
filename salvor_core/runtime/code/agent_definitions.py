"""Agent definitions in the store, so that an open run finishes on the prompt it started with.

A definition also says which tools asked for approval. That is outside the agent's hash, and it
outlasts the code: a tool that needed approval when the run began still does.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ...log import present
from ...specs import Agent, Attempt, Budgets, Pricing, Tool, ToolCall
from ...values import InvalidValue, Json, SalvorError, hash_value

_ALWAYS, _CONDITIONAL = "always", "conditional"
_NEVER, _OWN = "never", "function"

_described: WeakKeyDictionary[Agent[Any], tuple[str, Json]] = WeakKeyDictionary()


class AgentUnavailable(SalvorError):
    """A run's stored agent cannot be put together from what is installed."""

    code = "unknown_agent"


def describe_agent(agent: Agent[Any]) -> tuple[str, Json]:
    """An agent's document and its key. It holds everything except code and credentials."""
    if agent not in _described:
        document = {
            "definition": agent.definition,
            "name": agent.name,
            "max_response_tokens": agent.max_response_tokens,
            "settings": agent.settings,
            "record_prompts": agent.record_prompts,
            "own_client": agent.client is not None,
            "agents": {n: describe_agent(t.agent)[1] for n, t in agent.tools.items() if t.agent},
            **present(approvals=approvals_of(agent.tools)),
            **_options_of(agent),
        }
        _described[agent] = f"agent:{agent.hash}:{hash_value(document)[-16:]}", document
    return _described[agent]


def _options_of(agent: Agent[Any]) -> dict[str, Json]:
    """Those that are left at their defaults are left out, so that such a document keeps its key."""
    fallback, history = agent.fallback, agent.history
    handoffs = {n: tool.hands_off_to for n, tool in agent.tools.items() if tool.hands_off_to}
    return present(
        schemas=agent.shown_schemas or None,
        instructions=agent.instructions and True,
        handoffs=handoffs or None,
        fallback=describe_agent(fallback)[1] if isinstance(fallback, Agent) else fallback,
        history=None if history == "auto" else _OWN if callable(history) else history or _NEVER,
    )


def unstored_part(document: Json) -> str | None:
    """What a stored agent cannot do without, and cannot get from anywhere but a successor."""
    fallback = document.get("fallback")
    if document["own_client"] or (isinstance(fallback, dict) and fallback["own_client"]):
        return "client"
    return "instructions" if "instructions" in document else None


def approvals_of(tools: Mapping[str, Tool]) -> dict[str, str] | None:
    """Which of these tools ask for approval: `always`, or `conditional` on a predicate."""
    return {name: rule for name, tool in tools.items() if (rule := rule_of(tool))} or None


def with_approvals(tools: Mapping[str, Tool], recorded: Mapping[str, str]) -> dict[str, Tool]:
    """Today's tools, each asking for approval if the record says so."""
    return {
        name: _StoredTool(tool.definition(), tool, None, recorded[name])
        if _has_weakened(recorded.get(name), rule_of(tool))
        else tool
        for name, tool in tools.items()
    }


def could_succeed(agent: Agent[Any], document: Json) -> bool:
    """Whether this may be a newer version of the stored agent.

    With no name to go by, it must have the same model and the stored tools, and a client of its
    own only if the stored one had.
    """
    if agent.name is not None or document["name"] is not None:
        return bool(agent.name == document["name"])
    definition = document["definition"]
    return (
        agent.model == definition["model"]
        and (agent.client is not None) == document["own_client"]
        and all(tool["name"] in agent.tools for tool in definition["tools"])
    )


def code_of(tool: Tool) -> Tool:
    """The tool that does the work of this one."""
    return code_of(tool.code) if isinstance(tool, _StoredTool) and tool.code else tool


def restore_agent(
    document: Json, successor: Agent[Any] | None, find_tool: Callable[[str], Tool] | None
) -> Agent[Any]:
    """The stored agent, with today's code bound to its tools by name.

    `successor` lends its client, tools and output type. Without `find_tool`, missing code is left
    missing, which is enough to replay, and only output types are lent.
    """
    if find_tool and successor is not None and describe_agent(successor)[1] == document:
        return successor
    definition = document["definition"]
    lent = successor.tools if successor else {}
    tools = []
    for stored in definition["tools"]:
        name = stored["name"]
        hands_off_to = document.get("handoffs", {}).get(name)
        if (
            find_tool and hands_off_to and name not in lent
        ):  # Its agent is looked up if it is called.
            tools.append(_StoredTool(stored, None, None, None, hands_off_to))
            continue
        code = (lent.get(name) or find_tool(name)) if find_tool else None
        if code is not None and (misfit := _misfit(stored, code)):
            raise AgentUnavailable(
                f"Agent {document['name'] or hash_value(definition)} cannot go on with its stored"
                f" definition: tool `{name}` {misfit}. Install the old tool, or abandon the run."
            )
        sub_agent, sub_document = code.agent if code else None, document["agents"].get(name)
        if sub_document is not None and sub_agent is not None:
            sub_agent = _under_rules_of(sub_document, sub_agent)
        elif sub_document is not None and code is None:
            newer = lent[name].agent if name in lent else None
            sub_agent = restore_agent(sub_document, newer, None)
        rule = document.get("approvals", {}).get(name)
        tools.append(_StoredTool(stored, code, sub_agent, rule, hands_off_to))
    agent: Agent[Any] = Agent(
        definition["model"],
        definition["system_prompt"],
        tools=tools,
        budgets=Budgets(**definition["budgets"]),
        name=document["name"],
        pricing=definition["pricing"] and Pricing(**definition["pricing"]),
        client=successor.client if successor and find_tool else None,
        max_response_tokens=document["max_response_tokens"],
        output_schema=definition.get("output_schema"),
        settings=document["settings"],
        record_prompts=document["record_prompts"],
        **_restore_options(document, successor if find_tool else None),
    )
    agent.today = successor.today if successor and find_tool else None
    agent.shown_schemas = document.get("schemas", {})
    if successor is not None and successor.output_schema == agent.output_schema:
        agent.output = successor.output
    return agent


def _restore_options(document: Json, successor: Agent[Any] | None) -> dict[str, Any]:
    fallback, history = document.get("fallback"), document.get("history", "auto")
    if isinstance(fallback, dict):
        today = successor.fallback if successor and isinstance(successor.fallback, Agent) else None
        fallback = restore_agent(fallback, today, today.tools.__getitem__ if today else None)
        if successor and document["fallback"]["own_client"] and fallback.client is None:
            fallback = None  # Its client is gone, and a default provider must not stand in.
    if history == _OWN:
        history = successor.history if successor and callable(successor.history) else "auto"
    instructions = (successor and successor.instructions) or (lambda _: None)
    return {
        "instructions": instructions if "instructions" in document else None,
        "fallback": fallback,
        "history": None if history == _NEVER else history,
    }


def is_stored(tool: Tool) -> bool:
    return isinstance(tool, _StoredTool)


def rule_of(tool: Tool) -> str | None:
    """`always`, `conditional`, or None if the tool never asks for approval."""
    if not tool.asks_approval:
        return None
    if isinstance(tool, _StoredTool):
        return _ALWAYS if tool.always_asks or tool.code is None else rule_of(tool.code)
    return _CONDITIONAL if tool.has_approval_rule else _ALWAYS


def _has_weakened(recorded: str | None, today: str | None) -> bool:
    """Whether today's tool asks for approval less than the recorded rule says.

    If so, every call asks. A predicate is not stored, so any predicate counts as the recorded one.
    """
    return recorded is not None and today not in (recorded, _ALWAYS)


def _under_rules_of(stored: Json, agent: Agent[Any]) -> Agent[Any]:
    """A sub-agent starts on today's definition, with the approvals that its run began with."""
    document = _keeping_approvals(stored, describe_agent(agent)[1])
    return restore_agent(document, agent, agent.tools.__getitem__)


def _keeping_approvals(stored: Json, today: Json) -> Json:
    rules, before = dict(today.get("approvals", {})), stored.get("approvals", {})
    for tool in today["definition"]["tools"]:
        if _has_weakened(before.get(tool["name"]), rules.get(tool["name"])):
            rules[tool["name"]] = _ALWAYS
    agents = {
        name: _keeping_approvals(stored["agents"].get(name, document), document)
        for name, document in today["agents"].items()
    }
    return {**today, "agents": agents, **present(approvals=rules or None)}


def _misfit(stored: Json, code: Tool) -> str | None:
    """Why a call that fits the stored definition may not fit today's code."""
    if code.effect != stored["effect"]:
        return f"has changed its effect from {stored['effect']} to {code.effect}"
    old, new = stored["input_schema"], code.input_schema
    if old == new or not (isinstance(old, dict) and isinstance(new, dict)):
        return None
    if added := [name for name in new.get("required", ()) if name not in old.get("required", ())]:
        return f"now requires the argument `{added[0]}`"
    for name, before in old.get("properties", {}).items():
        now = new.get("properties", {}).get(name)
        if now is None and not new.get("additionalProperties"):
            return f"no longer takes the argument `{name}`"
        if _types(now) and not (_types(before) or {"any"}) <= _types(now):
            return f"has changed the type of its argument `{name}`"
    return None


def _types(schema: Json) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    types = types.union(*map(_types, schema.get("anyOf", ())))
    return types | {"integer"} if "number" in types else types


class _StoredTool(Tool):
    """Shows the model the stored definition, keeps its approval rule, and runs today's code."""

    def __init__(
        self,
        stored: Json,
        code: Tool | None,
        agent: Agent[Any] | None,
        rule: str | None,
        hands_off_to: str | None = None,
    ) -> None:
        self.hands_off_to = hands_off_to
        self.name, self.effect = stored["name"], stored["effect"]
        self._stored, self.code = stored, code
        if code is not None:
            self.timeout, self.retries = code.timeout, code.retries
            self.settle_after, self.threaded = code.settle_after, code.threaded
            self.editable = code.editable
        self.agent = agent or (code.agent if code else None)
        self.always_asks = _has_weakened(rule, rule_of(code) if code else None)
        self.asks_approval = self.always_asks or (code is not None and code.asks_approval)

    def definition(self) -> dict[str, Json]:
        return dict(self._stored)

    @property
    def description(self) -> str:
        return str(self._stored["description"])

    @property
    def input_schema(self) -> Json:
        return self._stored["input_schema"]

    @property
    def output_schema(self) -> Json | None:
        return self._stored.get("output_schema")

    @property
    def reconciles(self) -> bool:
        return self.code is not None and self.code.reconciles

    def declared_key(self, input: Json) -> str | None:
        return self.code.declared_key(input) if self.code else None

    def key_in_run(self, input: Json, labels: Mapping[str, str]) -> str | None:
        return self.code.key_in_run(input, labels) if self.code else None

    @property
    def declares_key(self) -> bool:
        return self.code is not None and self.code.declares_key

    def fill_defaults(self, input: Json) -> Json | None:
        return self._bound().fill_defaults(input)

    def check_output(self, output: Json) -> None:
        self._bound().check_output(output)

    def check_names(self, input: Json, exact: bool) -> None:
        self._bound().check_names(input, exact)

    def check_values(self, given: object, input: Json) -> None:
        self._bound().check_values(given, input)

    @property
    def withheld(self) -> Sequence[str]:
        return self.code.withheld if self.code else ()

    def arguments(self, input: Json) -> Json:
        return self._bound().arguments(input)

    def input_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self._bound().input_of(args, kwargs)

    def parse_output(self, output: Json) -> Any:
        return self._bound().parse_output(output)

    def bind(self, input: Json) -> Attempt:
        return self._bound().bind(input)

    async def needs_approval(self, input: Json, call: ToolCall) -> bool:
        return self.always_asks or await self._bound().needs_approval(input, call)

    async def probe(self, input: Json, call: ToolCall) -> object:
        return await self._bound().probe(input, call)

    def _bound(self) -> Tool:
        if self.code is None:
            raise InvalidValue(f"the code of tool `{self.name}` is not installed")
        return self.code
