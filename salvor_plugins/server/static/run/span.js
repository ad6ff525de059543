// The details of one call or wait.

import { h } from "../lib/dom.js";
import { count, duration, moment, money } from "../lib/format.js";
import { longText, valueView } from "../lib/value.js";
import { badge, button, facts, section } from "../lib/widgets.js";
import { blockView } from "./conversation.js";
import { openFork } from "./fork.js";
import { spanState } from "./record.js";

export const lengthOf = (span) => duration((span.end ?? Date.now()) - span.start);

export function spanParts(span) {
  const [input, output] = span.type === "wait" ? ["Under review", "Answer"] : ["Input", "Output"];
  const error = span.doubt ?? span.error;
  return [
    span.reason && section("Reason", h("p", {}, longText(span.reason))),
    span.input != null && section(input, valueView(span.input)),
    span.output !== undefined && section(span.by ? `${output}, from ${span.by}` : output, valueView(span.output)),
    span.response && section(span.purpose === "summary" ? "Summary of earlier turns" : "Reply", span.response.content.map((block) => blockView(block))),
    span.text && section("Text so far", h("p", { class: "prose" }, longText(span.text))),
    error && section("Error", h("p", { class: "error-text" }, longText(error))),
  ];
}

export function spanDetail(runId, span) {
  return [
    h("header", {},
      h("h2", {}, longText(span.name, 200)),
      badge(...spanState(span)),
      span.type !== "wait" && button("Fork from here", () => openFork(runId, { from_seq: span.seq })),
    ),
    facts([
      ["Kind", span.effect ? `${span.effect} tool` : span.type === "wait" ? `${span.kind ?? "ask"} wait` : "model call"],
      ["Agent", span.agent ?? null],
      ["Place", span.place || null],
      ["Lane", span.lane || null],
      ["Event", count(span.seq)],
      ["Started", moment(span.start)],
      ["Took", span.end !== undefined && lengthOf(span)],
      ["Tokens", span.usage && `${count(span.usage.input_tokens)} in, ${count(span.usage.output_tokens)} out`],
      ["Cost", span.cost ? money(span.cost) : null],
      ["Settled by", span.settledBy && (span.by ?? span.settledBy)],
      ["Key", span.key && h("code", {}, span.key)],
    ]),
    spanParts(span),
  ];
}

export function spanDisclosure(span) {
  const summary = h("summary", {},
    h("span", { class: `dot ${spanState(span)[1]}`, title: spanState(span)[0] }),
    h("span", { class: "clipped" }, span.name, " ", h("span", { class: "muted" }, span.place)),
    h("span", { class: "muted" }, span.end === undefined ? spanState(span)[0] : lengthOf(span)),
  );
  const element = h("details", {}, summary);
  element.addEventListener("toggle", () => element.append(h("div", { class: "stack" }, spanParts(span))), { once: true });
  return element;
}
