// The graph, with each node's state, beside the details of the chosen node.

import { get } from "../lib/api.js";
import { fill, h, refill, svg } from "../lib/dom.js";
import { clip, count, duration, plural, shortId } from "../lib/format.js";
import { longText, valueView } from "../lib/value.js";
import { arrowKeys, badge, button, empty, facts, failure, inBatches, loading, section } from "../lib/widgets.js";
import { openFork } from "./fork.js";
import { NODE, layOut, pathOf } from "./layout.js";
import { nodeState } from "./record.js";
import { spanDisclosure, spanParts } from "./span.js";

const MAX_DRAWN = 5000;
const OUTCOMES = ["rejected", "expired", "error"];

export function graphPanel({ runId, record, signal }) {
  const element = h("div", {}, loading());
  let drawing;
  async function load() {
    try {
      const { document } = await get(`graphs/${record.head.graph_hash}`, {}, signal);
      const { agents } = await get("agents", {}, signal);
      if (document.nodes.length > MAX_DRAWN) {
        const advice = `It has ${count(document.nodes.length)} nodes. The timeline shows every call.`;
        return fill(element, empty("This graph is too large to draw", advice));
      }
      drawing = new Drawing(runId, record, document, new Map(agents.map((a) => [a.agent, a.name])));
      fill(element, drawing.element);
      drawing.fit(0.7);
      drawing.update();
    } catch (error) {
      fill(element, failure(error, load));
    }
  }
  load();
  return { element, update: () => drawing?.update() };
}

class Drawing {
  #chosen; // Until the user picks a node, the panel follows the run.
  #shown;
  #scale = 1;

  constructor(runId, record, document, agentNames) {
    Object.assign(this, { runId, record, agentNames, ...layOut(document) });
    this.specs = new Map(document.nodes.map((node) => [node.payload.id, node]));
    for (const edge of this.edges) {
      const { d, label } = pathOf(edge);
      edge.element = svg("g", { class: "edge" }, svg("path", { d }), edge.label && svg("text", label, clip(edge.label, 18)));
    }
    for (const node of this.nodes) {
      const style = { left: `${node.x - NODE.width / 2}px`, top: `${node.y}px`, width: `${NODE.width}px`, height: `${NODE.height}px` };
      node.element = h("button", { type: "button", style, tabindex: -1, onclick: () => this.#choose(node) });
    }
    const buttons = this.nodes.map((node) => node.element);
    const size = { width: this.width, height: this.height };
    this.sheet = h("div", { class: "sheet", role: "group", "aria-label": "Nodes", onkeydown: (e) => arrowKeys(e, buttons) },
      svg("svg", { ...size, "aria-hidden": "true" }, this.edges.map((edge) => edge.element)),
      buttons,
    );
    this.frame = h("div", { class: "frame" }, this.sheet);
    this.canvas = h("div", { class: "canvas" }, this.frame);
    this.detail = h("aside", { class: "detail", "aria-label": "Node" });
    const zoomer = (text, name, factor) => h("button", { type: "button", "aria-label": name, onclick: () => this.#zoom(this.#scale * factor) }, text);
    const tools = h("div", { class: "zoom" }, zoomer("−", "Zoom out", 0.8), zoomer("+", "Zoom in", 1.25), button("Fit", () => this.fit(0.1)));
    this.element = h("div", { class: "split" }, h("div", { class: "stage" }, this.canvas, tools), this.detail);
  }

  fit(least) {
    const fitting = Math.min(1, this.canvas.clientWidth / this.width, this.canvas.clientHeight / this.height);
    this.#zoom(Math.max(least, fitting || 1));
  }

  update() {
    const { nodes } = this.record;
    for (const node of this.nodes) this.#drawNode(node, nodes.get(node.spec.id));
    for (const edge of this.edges) {
      const taken = isTaken(edge, nodes.get(edge.from.spec.id), nodes.get(edge.to.spec.id));
      edge.element.classList.toggle("taken", taken);
    }
    const reached = [...nodes.values()].filter((node) => !node.skipped);
    const current = reached.find((node) => node.end === undefined) ?? reached.at(-1);
    const node = this.#chosen ?? this.nodes.find((each) => each.spec.id === current?.id) ?? this.nodes[0];
    if (!node) return;
    if (node !== this.#shown) {
      if (this.#shown) Object.assign(this.#shown.element, { tabIndex: -1, ariaPressed: null });
      Object.assign(node.element, { tabIndex: 0, ariaPressed: "true" });
      this.#shown = node;
      if (!this.#chosen) this.#centre();
    }
    const progress = nodes.get(node.spec.id);
    const version = [node.spec.id, node.version, progress?.spans.length, progress?.spans.at(-1)?.status];
    refill(this.detail, version.join(), () => this.#describe(node, progress));
  }

  #choose(node) {
    this.#chosen = node;
    this.update();
  }

  #zoom(scale) {
    this.#scale = Math.min(1.6, Math.max(0.1, scale));
    this.sheet.style.transform = `scale(${this.#scale})`;
    Object.assign(this.frame.style, { width: `${this.width * this.#scale}px`, height: `${this.height * this.#scale}px` });
    this.#centre();
  }

  #centre() {
    const { canvas } = this;
    if (!this.#shown) return;
    canvas.scrollTo(this.#shown.x * this.#scale - canvas.clientWidth / 2, this.#shown.y * this.#scale - canvas.clientHeight / 2);
  }

  #drawNode(node, progress) {
    const [word, tone] = nodeState(progress, this.record);
    const step = progressNote(progress);
    const note = step ?? (tone === "good" ? duration(progress.end - progress.start) : word);
    node.version = `${word} ${note}`;
    refill(node.element, node.version, () => {
      const name = node.spec.name ?? node.spec.id;
      const share = progress?.items && progress.done / (progress.items.length || 1);
      Object.assign(node.element, { className: `node ${tone}`, title: name, ariaLabel: `${name}: ${word}, ${note}` });
      return [
        h("strong", {}, name),
        h("span", { class: "kind" }, step && tone !== "good" ? word : node.kind),
        h("span", { class: "note" }, note),
        progress?.items && h("span", { class: "meter", style: { width: `${100 * share}%` } }),
      ];
    });
  }

  #calls({ kind, payload }) {
    if (kind === "tool") return payload.tool;
    const hash = payload.agent_hash;
    return hash && (this.agentNames.get(hash) ?? `agent ${shortId(hash)}`);
  }

  #describe({ kind, spec }, progress) {
    const body = spec.body?.kind === "node" ? this.#calls(this.specs.get(spec.body.value)) : spec.body && plural(spec.body.value.nodes.length, "node");
    const isPlain = (span) => span.status === "done";
    const spans = (progress?.spans ?? []).toSorted((a, b) => (spec.body ? isPlain(a) - isPlain(b) : 0));
    const entered = progress && !progress.skipped;
    return [
      h("header", {},
        h("h2", {}, spec.name ?? spec.id),
        badge(...nodeState(progress, this.record)),
        entered && button("Fork from here", () => openFork(this.runId, { from_node: spec.id })),
      ),
      facts([
        ["Kind", kind],
        ["Id", spec.name && spec.id],
        ["Calls", this.#calls({ kind, payload: spec }) ?? body],
        ["Took", progress?.end !== undefined && duration(progress.end - progress.start)],
        ["Case taken", progress?.case],
        ["Items done", progress?.items && `${progressNote(progress)}, up to ${count(spec.concurrency)} at once`],
        ["Passes", progress?.passes && count(progress.passes)],
        ["Stopped", progress?.converged?.reason],
        ["Skipped", progress?.skipped && longText(progress.skipped)],
      ]),
      spans.length === 1 && !spec.body && spanParts(spans[0]),
      spans.length > (spec.body ? 0 : 1) && section("Calls and waits", h("div", { class: "calls" }, inBatches(spans, 25, spanDisclosure))),
      progress?.items && h("details", { class: "fold" }, h("summary", {}, "Items"), valueView(progress.items)),
      h("details", { class: "fold" }, h("summary", {}, "Definition"), valueView(spec)),
    ];
  }
}

function progressNote(progress) {
  if (progress?.items) return `${count(progress.done)} of ${count(progress.items.length)}`;
  if (progress?.passes) return `pass ${count(progress.passes)}`;
  return progress?.case;
}

function isTaken(edge, from, to) {
  if (from?.end === undefined || !to || to.skipped) return false;
  if (from.case !== undefined) return edge.label === from.case;
  return OUTCOMES.includes(edge.label) || from.outcome ? edge.label === from.outcome : true;
}
