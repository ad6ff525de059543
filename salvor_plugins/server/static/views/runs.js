// The list of runs: one page at a time, newest first, with its filters in the address.

import { get } from "../lib/api.js";
import { fill, h, refill, syncList } from "../lib/dom.js";
import { count, duration, programName, runCost, shortId } from "../lib/format.js";
import { every } from "../lib/timing.js";
import { empty, failure, hasEnded, labelChips, loading, stateBadge, time } from "../lib/widgets.js";

const PAGE = 50;
const GROUPS = {
  All: [],
  Active: ["running", "awaiting_model", "awaiting_tool"],
  Waiting: ["suspended", "budget_exceeded"],
  "In doubt": ["needs_reconciliation"],
  Sleeping: ["sleeping"],
  Completed: ["completed"],
  Failed: ["failed"],
  Abandoned: ["abandoned"],
};
const COLUMNS = { Run: "name", State: "state", Labels: "labels", Started: "started", Duration: "figure", Tokens: "figure", Cost: "cost" };

export function runsView(params, signal) {
  const filter = { state: params.getAll("state"), label: params.getAll("label") };
  const after = params.get("after");
  const [rows, note, pager] = [h("tbody", {}), h("div", {}, loading()), h("nav", { class: "pager", "aria-label": "Pages" })];
  const heads = Object.entries(COLUMNS).map(([name, style]) => h("th", { class: style }, name));
  const table = h("table", { class: "runs", hidden: true }, h("thead", {}, h("tr", {}, heads)), rows);

  async function load() {
    try {
      const page = await get("runs", { ...filter, after, limit: PAGE, order: "newest", brief: true }, signal);
      syncList(rows, page.runs, (run) => run.run, () => h("tr", {}));
      page.runs.forEach((run, i) => refill(rows.children[i], JSON.stringify(run), () => cells(run)));
      table.hidden = !page.runs.length;
      refill(note, table.hidden, () => table.hidden && nothing(filter, after));
      refill(pager, page.next ?? "", () => [
        after && h("a", { class: "button", href: address(filter) }, "Newest"),
        page.next && h("a", { class: "button", href: address({ ...filter, after: page.next }) }, "Older"),
      ]);
    } catch (error) {
      if (table.hidden) refill(note, error.message, () => failure(error, load));
    }
  }
  every(3000, signal, load);
  return h("div", { class: "page" }, h("h1", {}, "Runs"), filters(filter), h("div", { class: "card" }, table, note), pager);
}

function address(query) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  return `#/runs?${new URLSearchParams(pairs)}`;
}

function filters(filter) {
  const groups = Object.entries(GROUPS).map(([name, state]) => {
    const isCurrent = String(state) === String(filter.state);
    return h("a", { href: address({ ...filter, state }), "aria-current": isCurrent && "true" }, name);
  });
  const applied = filter.label.map((text) => {
    const href = address({ ...filter, label: filter.label.filter((other) => other !== text) });
    return h("a", { class: "chip applied", href, "aria-label": `Remove the filter ${text}` }, text, " ×");
  });
  const hint = "label=value, or a run id";
  const input = h("input", { type: "search", placeholder: hint, "aria-label": `Find by ${hint}`, required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    const text = input.value.trim();
    const label = [...new Set([...filter.label, text])];
    location.hash = text.includes("=") ? address({ ...filter, label }) : `#/runs/${encodeURIComponent(text)}`;
  };
  return h("div", { class: "filters" },
    h("nav", { class: "segments", "aria-label": "State" }, groups),
    h("form", { role: "search", onsubmit }, applied, input),
  );
}

function cells(run) {
  const tokens = run.usage.input_tokens + run.usage.output_tokens;
  const blank = () => h("span", { class: "faint" }, "–");
  const content = [
    h("a", { href: `#/runs/${run.run}` }, h("strong", {}, programName(run)), h("code", {}, shortId(run.run))),
    stateBadge(run),
    h("div", { class: "chips" }, labelChips(run)),
    time(run.first_recorded_at),
    hasEnded(run) ? duration(new Date(run.last_recorded_at) - new Date(run.first_recorded_at)) : blank(),
    tokens ? count(tokens) : blank(),
    run.step_count ? runCost(run) : blank(),
  ];
  return Object.values(COLUMNS).map((style, i) => fill(h("td", { class: style }), content[i]));
}

function nothing(filter, after) {
  if (filter.state.length || filter.label.length || after) {
    return empty("No runs match", h("a", { href: "#/runs" }, "Clear the filters"));
  }
  return empty("No runs yet", "Start one with ", h("code", {}, "salvor run"), ", from Python or over HTTP, and it appears here.");
}
