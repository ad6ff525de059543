// Calls and waits against time: an overview with lanes side by side, and a row for each.

import { h, refill } from "../lib/dom.js";
import { clip, duration, plural } from "../lib/format.js";
import { empty } from "../lib/widgets.js";
import { spanState } from "./record.js";
import { lengthOf, spanDetail } from "./span.js";
import { searchBox, virtualList } from "./virtual-list.js";

const OVERVIEW_HEIGHT = 120;

export function timelinePanel({ runId, record }) {
  let chosen;
  let axis = timeAxis([]);
  const detail = h("aside", { class: "detail", "aria-label": "Call" });
  const total = h("span", { class: "muted" });
  const overview = laneOverview((span) => list.choose(search.matching().indexOf(span)));
  const search = searchBox("Filter by name, place or state", record.spans, (s) => `${s.name} ${s.place} ${spanState(s)[0]}`, update);
  const list = virtualList({
    label: "Calls and waits",
    version: (span) => [span.seq, spanState(span)[0], axis.version].join(),
    render: (span) => row(span, axis),
    onChoose: (span) => {
      chosen = span;
      update();
    },
  });

  function update() {
    const spans = search.matching();
    if (axis.events !== record.events.length || axis.isGrowing) axis = { ...timeAxis(record.spans), events: record.events.length };
    const busy = axis.busy ? ` · busy for ${duration(axis.busy)}` : "";
    total.textContent = `${plural(spans.length, "step")}${busy}`;
    list.show(spans);
    overview.draw(spans, axis, chosen, record.hasLanes);
    if (!chosen && spans.length) return list.choose(0);
    refill(detail, chosen ? `${chosen.seq} ${spanState(chosen)}` : "", () =>
      chosen ? spanDetail(runId, chosen) : empty("No calls yet", "Model calls, tool calls and waits appear here."),
    );
  }
  const legend = h("span", { class: "legend" }, ["model", "tool", "write", "wait"].map((type) => h("span", { class: `as-${type}` }, type)));
  const stage = h("div", { class: "stage" }, h("div", { class: "toolbar" }, search.element, total, legend), overview.element, list.element);
  return { element: h("div", { class: "split" }, stage, detail), update };
}

function colourOf(span) {
  if (span.doubt || span.status === "failed") return "failed";
  return span.effect === "write" ? "write" : span.type;
}

function row(span, axis) {
  const [left, right] = axis.extent(span);
  const [word, tone] = spanState(span);
  const style = { left: `${100 * left}%`, width: `${100 * (right - left)}%` };
  return [
    h("span", { class: `dot ${tone}`, role: "img", "aria-label": word }),
    h("span", { class: "clipped" }, clip(span.name, 200), " ", h("span", { class: "muted" }, span.place)),
    h("span", { class: "track" }, h("span", { class: `bar as-${colourOf(span)}`, style })),
    h("span", { class: "length" }, span.status === "done" ? lengthOf(span) : word),
  ];
}

/**
 * Maps times to 0..1. Stretches in which no call ran are shortened, or a day's wait for an
 * approval would leave the calls around it invisible.
 */
function timeAxis(spans) {
  const now = Date.now();
  const periods = [];
  let [isGrowing, last] = [false, 0];
  for (const span of spans) {
    const isCall = span.type !== "wait" && !span.doubt && !span.settledBy;
    const end = isCall ? (span.end ?? now) : span.start;
    isGrowing ||= isCall && span.end === undefined;
    last = Math.max(last, span.end ?? now);
    if (periods.length && span.start <= periods.at(-1).end) periods.at(-1).end = Math.max(periods.at(-1).end, end);
    else periods.push({ start: span.start, end });
  }
  if (periods.length && last > periods.at(-1).end) periods.push({ start: last, end: last });
  const busy = periods.reduce((sum, { start, end }) => sum + end - start, 0);
  let length = 0;
  periods.forEach((period, i) => {
    period.gap = i ? Math.min(period.start - periods[i - 1].end, Math.max(busy / 8, 5)) : 0;
    period.at = length + period.gap;
    length = period.at + period.end - period.start;
  });
  function place(time) {
    let [low, high] = [0, periods.length - 1];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (periods[middle].end < time) low = middle + 1;
      else high = middle;
    }
    const { start, at, gap } = periods[low];
    const offset = time >= start || !low ? time - start : (-gap * (start - time)) / (start - periods[low - 1].end);
    return Math.max(0, Math.min(1, (at + offset) / (length || 1)));
  }
  return { busy, isGrowing, version: `${length} ${spans.length}`, extent: (span) => [place(span.start), place(span.end ?? now)] };
}

/** Every span at once on a canvas. What ran at the same time is on tracks side by side. */
function laneOverview(onChoose) {
  let boxes = [];
  const onclick = ({ offsetX: x, offsetY: y }) => {
    const hit = boxes.findLast((box) => x >= box.x - 2 && x <= box.x + box.width + 2 && y >= box.y && y <= box.y + box.pitch);
    if (hit) onChoose(hit.span);
  };
  const canvas = h("canvas", { role: "img", onclick });
  const caption = h("span", { class: "muted" });
  const element = h("div", { class: "overview", hidden: true }, caption, canvas);

  function draw(spans, axis, chosen, hasLanes) {
    element.hidden = !hasLanes;
    if (!hasLanes) return;
    const ends = [];
    const tracks = spans.map((span) => {
      const free = ends.findIndex((end) => end <= span.start);
      const track = free < 0 ? Math.min(ends.length, OVERVIEW_HEIGHT - 1) : free;
      ends[track] = span.end ?? Infinity;
      return track;
    });
    caption.textContent = canvas.ariaLabel = `Up to ${plural(ends.length, "lane")}${ends.length < OVERVIEW_HEIGHT ? "" : " or more"} at once`;
    const pitch = Math.min(14, OVERVIEW_HEIGHT / (ends.length || 1));
    const [width, height] = [canvas.clientWidth, Math.ceil(pitch * ends.length)];
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    canvas.style.height = `${height}px`;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const style = getComputedStyle(canvas);
    const colours = Object.fromEntries(["model", "tool", "write", "wait", "failed", "text"].map((name) => [name, style.getPropertyValue(`--${name}`)]));
    boxes = spans.map((span, i) => {
      const [left, right] = axis.extent(span);
      return { span, pitch, x: left * (width - 2), y: tracks[i] * pitch, width: Math.max(2, (right - left) * (width - 2) - 1) };
    });
    const thickness = pitch > 4 ? pitch - 3 : pitch;
    for (const box of boxes) {
      pen.fillStyle = colours[colourOf(box.span)];
      pen.fillRect(box.x, box.y, box.width, thickness);
    }
    const marked = boxes.find((box) => box.span === chosen);
    Object.assign(pen, { strokeStyle: colours.text, lineWidth: 2 });
    if (marked) pen.strokeRect(marked.x + 1, marked.y + 1, marked.width - 2, thickness - 2);
  }
  return { element, draw };
}
