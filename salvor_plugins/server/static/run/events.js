// The log itself, one row for each event.

import { fill, h } from "../lib/dom.js";
import { clip, count, moment, plural } from "../lib/format.js";
import { asText } from "../lib/json.js";
import { valueView } from "../lib/value.js";
import { facts, section } from "../lib/widgets.js";
import { searchBox, virtualList } from "./virtual-list.js";

const HINTS = ["node", "tool", "model", "reason", "error", "name", "program", "flow", "output", "input"];

function hint({ payload }) {
  const field = HINTS.find((name) => name in payload);
  return field ? clip(asText(payload[field]), 160) : "";
}

export function eventsPanel({ record }) {
  let hasChosen = false;
  const detail = h("aside", { class: "detail", "aria-label": "Event" });
  const total = h("span", { class: "muted" });
  const search = searchBox("Search the events", record.events, ({ event }) => JSON.stringify(event), update);
  const list = virtualList({
    label: "Events",
    version: ({ seq }) => seq,
    render: ({ seq, event, recorded_at }) => [
      h("span", { class: "seq" }, seq),
      h("span", { class: "clipped" }, event.kind, " ", h("span", { class: "muted" }, hint(event))),
      h("span", { class: "length" }, new Date(recorded_at).toLocaleTimeString([], { hourCycle: "h23" })),
    ],
    onChoose: ({ seq, lane, event, recorded_at }) => {
      hasChosen = true;
      fill(detail,
        h("header", {}, h("h2", {}, event.kind)),
        facts([["Event", count(seq)], ["Recorded", moment(recorded_at)], ["Lane", lane]]),
        section("Payload", valueView(event.payload)),
      );
    },
  });
  function update() {
    const events = search.matching();
    total.textContent = plural(events.length, "event");
    list.show(events);
    if (!hasChosen) list.choose(0);
  }
  const stage = h("div", { class: "stage" }, h("div", { class: "toolbar" }, search.element, total), list.element);
  return { element: h("div", { class: "split" }, stage, detail), update };
}
