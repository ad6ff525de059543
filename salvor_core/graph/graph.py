"""A valid graph, identified by the hash of its normalised document."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from ..values import (
    InvalidValue,
    Json,
    SchemaViolation,
    clone,
    decode,
    hash_value,
    short_hash,
    validate_against_schema,
)
from .check_references import Use, check_references
from .findings import Finding, InvalidGraph, Report, did_you_mean, quote
from .normalise import normalise
from .plan import Plan, Step
from .references import Bindings, MissingReference
from .validation import validate


class Graph:
    """Make one with `Graph.parse` or a `GraphBuilder`. It never changes afterwards.

    `attached` holds the agents and tools that came with it, which need no registering.
    """

    def __init__(self, normalised: dict[str, Json], attached: Iterable[object] = ()) -> None:
        self._document = normalised
        self.attached = tuple(attached)

    @classmethod
    def parse(
        cls,
        document: Mapping[str, Json] | str | bytes,
        source: str = "the graph",
        *,
        attached: Iterable[object] = (),
    ) -> Graph:
        """Read and validate a document, or raise `InvalidGraph`. `source` names it in errors."""
        graph = cls(normalise(document, source), attached)
        report, graph._unbound = validate(graph.plan)
        if report.errors:
            raise InvalidGraph(report.errors, source)
        graph.warnings = report.warnings
        return graph

    @classmethod
    def load(cls, data: dict[str, Json] | bytes) -> Graph:
        """Rebuild a graph from its own `to_dict()`, or those bytes, with no checks at all."""
        return cls(data if isinstance(data, dict) else decode(data))

    @cached_property
    def hash(self) -> str:
        return hash_value(self._document)

    @property
    def document(self) -> dict[str, Json]:
        """The normalised document itself, for storing. It must not be changed."""
        return self._document

    def to_dict(self) -> dict[str, Json]:
        """A copy of the normalised document."""
        return dict(clone(self._document))

    @cached_property
    def plan(self) -> Plan:
        return Plan(self._document)

    @cached_property
    def warnings(self) -> list[Finding]:
        """What is allowed but probably not meant."""
        return validate(self.plan)[0].warnings

    @property
    def summary(self) -> dict[str, Json]:
        steps = self.plan.declared
        return {
            "node_count": len(steps),
            "edge_count": len(self.plan.edges),
            "entry_nodes": sorted(step.id for step in steps if not step.inbound),
            "terminal_nodes": sorted(step.id for step in steps if not step.outbound),
        }

    @cached_property
    def tool_names(self) -> tuple[str, ...]:
        return self._mentions("tool")

    @cached_property
    def agent_hashes(self) -> tuple[str, ...]:
        return self._mentions("agent_hash")

    @cached_property
    def agent_names(self) -> tuple[str, ...]:
        """The agents that are named and not yet pinned to a hash."""
        return self._mentions("agent")

    def pin(self, hash_of: Callable[[str], str]) -> Graph:
        """This graph with each agent's name replaced by its hash."""
        if not self.agent_names:
            return self
        hashes = {name: hash_of(name) for name in self.agent_names}
        document = self.to_dict()
        for step in Plan(document).all_steps():
            if "agent" in step.spec:
                step.spec["agent_hash"] = hashes[step.spec.pop("agent")]
        return Graph(document, self.attached)

    def check_input(self, input: Json) -> None:
        """Raise `InvalidValue` if the graph asks for something that this input does not have."""
        bindings = Bindings({}, {}, input)
        for use in self._unbound:
            try:
                if use.field == "input":
                    bindings.require(use.text, input)
            except MissingReference as error:
                name = str(use.path.segments[0])
                keys = input if isinstance(input, dict) else ()
                nearest = Report().suggest(name, [*self.plan.steps, *keys, "input"])
                hint = did_you_mean(None if nearest == name else nearest)
                raise InvalidValue(f"node {quote(use.node)}: {error}{hint}") from None
        for step in self._typed_entries:
            given = bindings.arguments(step, input)
            if violations := validate_against_schema(given, step.spec["input_schema"]):
                raise SchemaViolation(f"the input of node {quote(step.id)}", violations)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.hash == other.hash

    def __hash__(self) -> int:
        return self.hash.__hash__()

    def __repr__(self) -> str:
        return f"<Graph {short_hash(self.hash)}, {len(self._document['nodes'])} nodes>"

    @cached_property
    def _unbound(self) -> list[Use]:
        return check_references(self.plan, Report())

    @cached_property
    def _typed_entries(self) -> list[Step]:
        """The entry nodes whose `input_schema` a run's input must meet."""
        entries = (step for step in self.plan.walk if not (step.inbound or step.catches))
        return [step for step in entries if "input_schema" in step.spec]

    def _mentions(self, field: str) -> tuple[str, ...]:
        return tuple({step.spec[field]: 0 for step in self.plan.all_steps() if field in step.spec})


def graph_hash(graph: Graph | Mapping[str, Json] | str | bytes) -> str:
    """The hash of a graph, or of any document that parses, valid or not."""
    return graph.hash if isinstance(graph, Graph) else hash_value(normalise(graph, "the graph"))


def graph_schema() -> dict[str, Json]:
    """The JSON Schema of graph documents, for editors."""
    from .document import Document

    schema = Document.model_json_schema()
    root = schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, **schema}
