"""Hands each finished span to the SDK, under ids that follow from the run's.

No span is ever open between two commits, so parking or losing a run leaves nothing to clean up.
"""

from __future__ import annotations

from copy import copy
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import (
    Link,
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from salvor_core.specs import Committed, Tenure
from salvor_core.toolkit import HEADS

from .conventions import describe
from .conversations import conversation_of
from .outline import Outline, Span


def _id(size: int, *parts: object) -> int:
    return int.from_bytes(sha256(repr(("salvor", *parts)).encode()).digest()[:size]) or 1


def _context(run_id: str, seq: int) -> SpanContext:
    return SpanContext(_id(16, run_id), _id(8, run_id, seq), False, TraceFlags(TraceFlags.SAMPLED))


class _Chosen(IdGenerator):
    """The API has no other way to say what a span's id is."""

    next: SpanContext

    def generate_span_id(self) -> int:
        return self.next.span_id

    def generate_trace_id(self) -> int:
        return self.next.trace_id


class Emitter:
    def __init__(self, provider: Any, with_content: bool) -> None:
        self._with_content = with_content
        self._outlines: WeakKeyDictionary[Tenure, Outline | None] = WeakKeyDictionary()
        self._ids = _Chosen()
        # Tracers are shared, so we change only copies.
        self._tracer = self._sdk_tracer = copy(provider.get_tracer("salvor"))
        if hasattr(self._tracer, "tracer"):  # Logfire's, which adds to what the SDK's does.
            self._tracer.tracer = self._sdk_tracer = copy(self._tracer.tracer)
        self._sdk_tracer.id_generator = self._ids

    def observe(self, events: Committed) -> None:
        tenure = events.tenure
        if tenure not in self._outlines:
            self._outlines[tenure] = self._catch_up(events)
        if (outline := self._outlines[tenure]) is not None:
            for event in events:
                for span in outline.apply(event) if event.seq >= tenure.length else ():
                    self._emit(span, outline)

    def _catch_up(self, events: Committed) -> Outline | None:
        """An outline of the run so far, or None if the run is not sampled.

        The root span is sent last, so we ask the sampler now what it will say about that span.
        """
        earlier = events.tenure.earlier
        head = (earlier or events)[0]
        assert head.kind in HEADS
        if not isinstance(self._sdk_tracer, Tracer):  # The SDK is disabled.
            return None
        outline = Outline(head, conversation_of(head))
        root = describe(Span(head, head, None), outline.conversation)
        trace_id, attributes = _id(16, head.run_id), root.all_attributes(False)
        sampling = self._sdk_tracer.sampler.should_sample(
            Context(), trace_id, root.name, SpanKind.INTERNAL, attributes
        )
        if sampling.decision is not Decision.RECORD_AND_SAMPLE:
            return None
        for event in earlier:
            for _ in outline.apply(event):
                pass  # Whoever recorded these has sent them.
        return outline

    def _emit(self, span: Span, outline: Outline) -> None:
        about, head, context = describe(span, outline.conversation), outline.head, Context()
        links = []
        if span.parent is not None:
            parent = NonRecordingSpan(_context(head.run_id, span.parent))
            context = set_span_in_context(parent, context)
        else:
            fork = head.payload.get("forked_from")
            after = head.payload.get("after") if head.kind == "RunStarted" else None
            origins = fork["run_id"] if fork else None, after
            links = [Link(_context(run_id, 0)) for run_id in origins if run_id]
        self._ids.next = _context(head.run_id, span.id)
        started = max(span.opening.at, outline.began_at or 0)
        made = self._tracer.start_span(
            about.name,
            context,
            SpanKind.CLIENT if about.client else SpanKind.INTERNAL,
            about.all_attributes(self._with_content),
            links,
            started,
        )
        if about.error is not None:
            made.set_status(StatusCode.ERROR, about.message if self._with_content else None)
        made.end(max(span.closing.at, started))  # Two machines' clocks may disagree.
