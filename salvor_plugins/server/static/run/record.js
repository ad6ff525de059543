// A run's events, folded one at a time into what the panels show: spans, nodes and conversations.

import { isObject } from "../lib/json.js";

const parentOf = (lane) => lane.slice(0, Math.max(0, lane.lastIndexOf("/")));
const WAIT_NAMES = { timer: "Sleep", failure: "Wait for retry", approval: "Approval", claim: "Wait for another run", child: "Wait for a child run" };
const READ_NAMES = new Map([["salvor_instructions", "Instructions"]]);

export class Record {
  events = [];
  spans = []; // Calls and waits, in the order in which they began.
  nodes = new Map(); // The top-level nodes that were reached, by id.
  talks = []; // Each is the model calls of one conversation.
  hasLanes = false;
  #open = new Map(); // Unfinished spans, by seq.
  #lanes = new Map([["", { places: [{ label: "" }] }]]);

  get head() {
    return this.events[0]?.event.payload;
  }

  get openSpans() {
    return [...this.#open.values()];
  }

  add(envelope) {
    const { kind, payload } = envelope.event;
    const name = envelope.lane ?? "";
    this.events.push(envelope);
    const at = { seq: envelope.seq, time: Date.parse(envelope.recorded_at), lane: this.#lane(name), name };
    this.#trackPlace(kind, payload, at);
    this.#trackSpan(kind, payload, at);
    if ("node" in payload && !("scope" in payload) && kind !== "Suspended") this.#trackNode(kind, payload, at);
  }

  /** Reply text that is still being written. Without `text`, the reply starts over. */
  addText({ seq, text }) {
    const span = this.#open.get(seq);
    if (span) span.draft = text === undefined ? "" : (span.draft ?? "") + text;
  }

  /** A new connection sends each unfinished reply again from its start. */
  forgetText() {
    for (const seq of this.#open.keys()) this.addText({ seq });
  }

  #lane(name) {
    if (!this.#lanes.has(name)) {
      const parent = this.#lane(parentOf(name));
      this.#lanes.set(name, { node: parent.node, places: [{ label: parent.places.at(-1).label }] });
      this.hasLanes = true;
    }
    return this.#lanes.get(name);
  }

  /** A place is a node, an item or a child run. Its model calls make one conversation. */
  #trackPlace(kind, payload, { lane }) {
    const scoped = (name) => (payload.scope ? `${payload.scope}/${name}` : name);
    const { places } = lane;
    if (kind === "ChildStarted") places.push({ label: payload.program });
    else if (kind === "ChildFinished" && places.length > 1) places.pop();
    else if (kind === "HandedOff") places.at(-1).agent = payload.agent;
    else if (kind === "NodeEntered") places.splice(-1, 1, { label: scoped(payload.node) });
    else if (kind.endsWith("IterationStarted")) places.splice(-1, 1, { label: scoped(`${payload.node}[${payload.index}]`) });
  }

  #trackNode(kind, payload, { lane, time }) {
    if (!this.nodes.has(payload.node)) this.nodes.set(payload.node, { id: payload.node, spans: [], start: time, done: 0 });
    const node = this.nodes.get(payload.node);
    if (kind === "NodeEntered") lane.node = node;
    else if (kind === "NodeExited") Object.assign(node, { end: time, outcome: payload.outcome });
    else if (kind === "NodeSkipped") node.skipped = payload.reason;
    else if (kind === "BranchTaken") node.case = payload.case;
    else if (kind === "MapFannedOut") node.items = payload.items;
    else if (kind === "FoldConverged") node.converged = payload;
    else if (kind === "FoldIterationStarted") node.passes = payload.index + 1;
    else if (kind === "MapIterationStarted") lane.item = [node, payload.index];
    else if (kind === "MapIterationJoined") finishItem(node, payload.index);
  }

  #trackSpan(kind, payload, at) {
    const close = (seq, fields) => {
      const span = this.#open.get(seq);
      if (span) Object.assign(span, { end: at.time, status: "done", by: payload.by, doubt: undefined, ...fields });
      this.#open.delete(seq);
    };
    switch (kind) {
      case "ModelCallRequested": {
        const [place, { model = "model", purpose }] = [at.lane.places.at(-1), payload];
        const span = this.#begin(at, { type: "model", name: purpose ? `${model} (${purpose})` : model, purpose, agent: place.agent });
        return purpose || this.#joinTalk(place, span); // A summary is no part of the conversation.
      }
      case "ModelCallCompleted":
        return close(payload.seq, { response: payload.response, usage: payload.usage, cost: payload.cost_usd });
      case "ModelCallFailed":
        return close(payload.seq, { status: "failed", error: payload.error, text: payload.text, cost: payload.cost_usd });
      case "ToolCallRequested":
        return this.#begin(at, { type: "tool", name: READ_NAMES.get(payload.tool) ?? payload.tool, effect: payload.effect, input: payload.input, key: payload.idempotency_key });
      case "ToolCallCompleted":
        return close(payload.seq, { ...outcomeOf(payload.output), settledBy: payload.settled_by });
      case "ToolCallInDoubt":
        return Object.assign(this.#open.get(payload.seq) ?? {}, { doubt: payload.error });
      case "ToolCallNotPerformed":
        return close(payload.seq, { status: "not performed", settledBy: payload.settled_by });
      case "WriteResolved":
        return close(payload.seq, payload.performed ? outcomeOf(payload.output) : { status: "not performed" });
      case "BudgetExceeded":
        return payload.fails || this.#begin(at, { type: "wait", kind: "budget", name: "Over budget", input: payload });
      case "Suspended": {
        const name = WAIT_NAMES[payload.kind] ?? payload.reason;
        return this.#begin(at, { type: "wait", kind: payload.kind, name, reason: payload.reason, input: payload.value });
      }
      case "Resumed":
        return close(payload.wait, { output: payload.input });
      case "WaitExpired":
        return close(payload.wait, this.#open.get(payload.wait)?.kind === "timer" ? {} : { status: "expired" });
      case "LaneFinished":
        return at.lane.item && finishItem(...at.lane.item); // Joins wait for the whole map.
      case "RunCompleted":
      case "RunFailed":
      case "RunAbandoned":
        this.endedAt = at.time;
        for (const span of this.#open.values()) Object.assign(span, { end: at.time, status: "unfinished" });
    }
  }

  #begin({ seq, time, lane, name }, fields) {
    const { label } = lane.places.at(-1);
    const span = { seq, start: time, lane: name, place: label === fields.name ? "" : label, status: "open", ...fields };
    this.spans.push(span);
    this.#open.set(seq, span);
    lane.node?.spans.push(span);
    return span;
  }

  #joinTalk(place, span) {
    if (!place.talk) this.talks.push((place.talk = { label: place.label, calls: [] }));
    place.talk.calls.push(span);
    span.talk = place.talk;
  }
}

function finishItem(node, index) {
  node.done = (node.finished ??= new Set()).add(index).size;
}

function outcomeOf(output) {
  const [tag, ...others] = isObject(output) ? Object.keys(output) : [];
  if (others.length) return { output };
  if (tag === "__salvor_error") return { status: "failed", error: output[tag].message };
  if (tag === "__salvor_suspend") return { status: "asked a question" };
  return { output: tag === "__salvor_output" ? output[tag] : output };
}

/** The word and the tone for a span. */
export function spanState(span) {
  if (span.doubt) return ["In doubt", "bad"];
  if (span.status === "open") return span.type === "wait" ? ["Waiting", "waiting"] : ["Running", "active"];
  if (span.status === "done") return ["Done", "good"];
  return [span.status[0].toUpperCase() + span.status.slice(1), span.status === "failed" ? "bad" : "idle"];
}

/** The word and the tone for a node, which is undefined until the run reaches it. */
export function nodeState(node, record) {
  if (!node) return ["Not reached", "unreached"];
  if (node.skipped) return ["Skipped", "unreached"];
  if (node.end !== undefined) {
    const outcomes = { rejected: ["Refused", "bad"], expired: ["Expired", "bad"], error: ["Failed", "bad"] };
    return outcomes[node.outcome] ?? ["Done", "good"];
  }
  if (record.endedAt !== undefined) return ["Stopped here", "bad"];
  const open = node.spans.filter((span) => span.status === "open");
  if (open.some((span) => span.doubt)) return ["In doubt", "bad"];
  if (open.some((span) => span.kind === "failure")) return ["Failed", "bad"];
  if (!open.length || open.some((span) => span.type !== "wait")) return ["Running", "active"];
  return open.every((span) => span.kind === "timer") ? ["Sleeping", "idle"] : ["Waiting", "waiting"];
}
