// One run, live: its header, what it needs from a person, and a tab for each way to look at it.

import { follow, get, post } from "../lib/api.js";
import { fill, h, refill } from "../lib/dom.js";
import { count, duration, programName, runCost, shortId } from "../lib/format.js";
import { schemaField } from "../lib/schema-form.js";
import { every, paced } from "../lib/timing.js";
import { longText } from "../lib/value.js";
import { actionForm, arrowKeys, button, facts, failure, hasEnded, labelChips, loading, openDialog, stateBadge, time, toast } from "../lib/widgets.js";
import { countInbox } from "../views/inbox.js";
import { FOR_PEOPLE, taskList, tasksOf } from "../views/tasks.js";
import { conversationPanel } from "./conversation.js";
import { eventsPanel } from "./events.js";
import { graphPanel } from "./graph.js";
import { Record } from "./record.js";
import { resultPanel } from "./result.js";
import { timelinePanel } from "./timeline.js";

const PANELS = {
  graph: ["Graph", graphPanel],
  timeline: ["Timeline", timelinePanel],
  conversation: ["Conversation", conversationPanel],
  result: ["Result", resultPanel],
  events: ["Events", eventsPanel],
};

export function runView(runId, params, signal) {
  const record = new Record();
  const page = h("div", { class: "page" }, loading());
  const header = h("header", { class: "run-head" });
  const progress = h("progress", { "aria-label": "Events loaded" });
  let run, tabs;
  const tasks = taskList({ size: 2, onDone: () => [refresh(), countInbox(signal)] });

  const redraw = paced(100, signal, () => {
    Object.assign(progress, { max: run.event_count, value: record.events.length });
    progress.hidden = record.events.length + 500 > run.event_count;
    // A write that was open when its driver died has no event to say so.
    const doubts = new Map(run.doubts.map((doubt) => [doubt.seq, doubt.error]));
    for (const span of doubts.size ? record.openSpans : []) span.doubt ??= doubts.get(span.seq);
    if (record.head) tabs.update();
  });

  const refresh = paced(400, signal, async () => {
    try {
      run = await get(`runs/${runId}`, {}, signal);
    } catch (error) {
      return run || fill(page, failure(error, !(error.status < 500) && refresh));
    }
    refill(header, JSON.stringify({ ...run, waits: 0, pending: 0, status: run.status.state }), () => describe(run, refresh));
    tasks.show(tasksOf(run, [...FOR_PEOPLE, "signal"]));
    if (!tabs) begin();
    redraw();
  });

  function begin() {
    document.title = `${programName(run)} · Salvor`;
    tabs = tabSet({ runId: run.run, record, signal }, run.kind, params.get("tab"));
    fill(page, header, tasks.element, h("div", { class: "card panels" }, progress, tabs.element));
    addEventListener("resize", redraw, { signal });
    every(1000, signal, () => hasEnded(run) || void redraw()); // Open calls grow.
    every(5000, signal, () => hasEnded(run) || refresh()); // Losing a driver records nothing.
    follow(run.run, reconnect, receive, signal).catch((error) => fill(page, failure(error)));
  }

  function reconnect() {
    record.forgetText();
    return record.events.length;
  }

  function receive(frames) {
    for (const { name, data } of frames) {
      if (name === "event") record.add(data);
      else if (name !== "end") record.addText(data);
      else if (data.error) fill(page, failure(new Error(data.error)));
    }
    if (record.events.length > run.event_count) refresh();
    redraw();
  }
  refresh();
  return page;
}

function tabSet(context, kind, wanted) {
  const names = Object.keys(PANELS).filter((name) => name !== "graph" || kind === "graph");
  const made = new Map();
  let current = names.includes(wanted) ? wanted : kind === "agent" ? "conversation" : names[0];
  const body = h("div", { role: "tabpanel", class: "panel" }, loading());
  const buttons = names.map((name) => h("button", { type: "button", role: "tab", onclick: () => choose(name) }, PANELS[name][0]));

  function choose(name) {
    current = name;
    history.replaceState(null, "", `#/runs/${context.runId}?tab=${name}`);
    mark();
    if (context.record.head) update();
  }
  function mark() {
    names.forEach((name, i) => Object.assign(buttons[i], { ariaSelected: String(name === current), tabIndex: name === current ? 0 : -1 }));
    body.ariaLabel = PANELS[current][0];
  }
  function update() {
    if (!made.size) fill(body);
    if (!made.has(current)) {
      made.set(current, PANELS[current][1](context));
      body.append(made.get(current).element);
    }
    for (const [name, panel] of made) panel.element.hidden = name !== current;
    made.get(current).update();
  }
  mark();
  return { element: [h("div", { class: "tabs", role: "tablist", onkeydown: (e) => arrowKeys(e, buttons) }, buttons), body], update };
}

function describe(run, onChange) {
  const { status, usage } = run;
  const link = (id) => id && h("a", { href: `#/runs/${id}` }, shortId(id));
  const ending = status.state === "abandoned" ? status.reason : status.error;
  return [
    h("div", { class: "title" },
      h("h1", {}, programName(run)),
      stateBadge(run),
      !hasEnded(run) && button("Abandon…", () => confirmAbandon(run, onChange), "danger"),
    ),
    h("div", { class: "summary" },
      h("div", { class: "chips" }, h("code", { class: "muted" }, run.run), labelChips(run)),
      facts([
        ["Forked from", link(run.forked_from)],
        ["Child of", link(run.parent)],
        ["Continues", link(run.after)],
        ["Wakes", status.wake_at && time(status.wake_at)],
        ["Started", time(run.first_recorded_at)],
        ["Took", hasEnded(run) && duration(new Date(run.last_recorded_at) - new Date(run.first_recorded_at))],
        ["Tokens", run.step_count > 0 && count(usage.input_tokens + usage.output_tokens)],
        ["Cost", run.step_count > 0 && runCost(run)],
      ], "figures"),
    ),
    ending && h("p", { class: status.error ? "error-text" : "muted" }, longText(ending)),
  ];
}

function confirmAbandon(run, onChange) {
  const { body, close, cancel } = openDialog("Abandon this run?");
  const reason = schemaField({ type: "string" }, { label: "Reason", required: false });
  const abandon = async () => {
    await post(`runs/${run.run}/abandon`, { reason: reason.read() });
    close();
    toast("Abandoned");
    onChange();
  };
  const warning = h("p", {}, "It starts no further call and cannot be resumed. What it has done is not undone.");
  fill(body, actionForm([warning, reason.element], [{ label: "Abandon", style: "danger", run: abandon }, cancel]));
  body.querySelector("textarea").focus();
}
