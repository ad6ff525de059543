// Forking. The plan comes first, and the writes that would repeat need consent.

import { post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { valueView } from "../lib/value.js";
import { actionForm, inBatches, loading, openDialog, time, toast } from "../lib/widgets.js";

/** `point` is {from_node} or {from_seq}. */
export async function openFork(runId, point) {
  const { body, cancel } = openDialog(`Fork from ${point.from_node ?? `event ${point.from_seq}`}`);
  const path = `runs/${runId}/fork`;
  fill(body, loading());
  try {
    const plan = await post(path, { ...point, dry_run: true });
    const run = async () => {
      // Only what was shown is acknowledged, so a write made since then refuses the fork.
      const child = await post(path, { ...point, acknowledge_writes: plan.writes.map((write) => write.seq) });
      toast("Forked");
      location.hash = `#/runs/${child.run}`;
    };
    const form = fill(body, actionForm(describe(plan), [{ label: "Fork", style: "primary", run }, cancel]));
    const consent = form.querySelector("input");
    const confirm = form.querySelector(".primary");
    confirm.disabled = Boolean(consent);
    consent?.addEventListener("change", () => (confirm.disabled = !consent.checked));
  } catch (error) {
    fill(body, actionForm(h("p", { class: "error-text", role: "alert" }, error.message), [cancel]));
  }
  body.querySelector("input, .actions button").focus({ preventScroll: true });
}

function describe({ prefix_event_count, writes, idempotent_calls }) {
  const write = (call) => h("div", { class: "stack tight" },
    h("p", {}, h("code", {}, call.tool), h("span", { class: "muted" }, ` · event ${call.seq} · `, time(call.recorded_at))),
    valueView(call.input),
  );
  return [
    h("p", {}, `A new run keeps the first ${plural(prefix_event_count, "event")} and does the rest again. This run stays as it is.`),
    writes.length
      ? h("section", { class: "hazards" }, h("h3", {}, `${plural(writes.length, "write")} would be made again`), h("div", { class: "stack" }, inBatches(writes, 20, write)))
      : h("p", { class: "muted" }, "No write would be made again."),
    idempotent_calls.length > 0 && h("p", { class: "muted" }, `${plural(idempotent_calls.length, "idempotent call")} would be made again, with the same keys.`),
    writes.length > 0 && h("label", { class: "consent" }, h("input", { type: "checkbox", required: true }), `Make ${writes.length > 1 ? "these writes" : "this write"} again`),
  ];
}
