// Forking. The plan comes first, and whatever could happen twice needs consent or a choice.

import { post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { plural, shortId } from "../lib/format.js";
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
      // Only what was shown is acknowledged, so a write or a fork made since then refuses this one.
      const choice = new FormData(form).get("origin");
      const child = await post(path, {
        ...point,
        acknowledge_writes: plan.writes.map((write) => write.seq),
        replace: choice === "replace",
        alongside: [...plan.unacknowledged_runs, ...(choice === "keep" ? [plan.origin] : [])],
      });
      toast("Forked");
      location.hash = `#/runs/${child.run}`;
    };
    const form = actionForm(describe(plan), [{ label: "Fork", style: "primary", run }, cancel]);
    fill(body, form);
    const confirm = form.querySelector(".primary");
    confirm.disabled = !form.checkValidity();
    form.addEventListener("change", () => (confirm.disabled = !form.checkValidity()));
  } catch (error) {
    fill(body, actionForm(h("p", { class: "error-text", role: "alert" }, error.message), [cancel]));
  }
  body.querySelector("input, .actions button").focus({ preventScroll: true });
}

function describe({ prefix_event_count, writes, idempotent_calls, needs_choice, other_runs, approvals }) {
  const write = (call) => h("div", { class: "stack tight" },
    h("p", {}, h("code", {}, call.tool), h("span", { class: "muted" }, ` · event ${call.seq} · `, time(call.recorded_at))),
    valueView(call.input),
  );
  const other = ({ run, state, may_act, writes: made }) => h("div", { class: "stack tight" },
    h("p", {}, h("code", {}, shortId(run)), ` · ${state.replaceAll("_", " ")}${may_act ? " · may still make writes" : ""}`),
    inBatches(made, 20, write),
  );
  const hazards = (title, items, view) => h("section", { class: "hazards" }, h("h3", {}, title), h("div", { class: "stack" }, inBatches(items, 20, view)));
  const consent = (label, input = { type: "checkbox" }) => h("label", { class: "consent" }, h("input", { ...input, required: true }), label);
  const option = (value, label) => consent(label, { type: "radio", name: "origin", value });
  return [
    h("p", {}, `A new run keeps the first ${plural(prefix_event_count, "event")} and does the rest again.${needs_choice ? "" : " This run stays as it is."}`),
    writes.length
      ? hazards(`${plural(writes.length, "write")} would be made again`, writes, write)
      : h("p", { class: "muted" }, "No write of this run would be made again."),
    idempotent_calls.length > 0 && h("p", { class: "muted" }, `${plural(idempotent_calls.length, "idempotent call")} would be made again, with the same keys.`),
    approvals.length > 0 && h("p", { class: "muted" }, `${plural(approvals.length, "approval")} would be asked for again.`),
    writes.length > 0 && consent(`Make ${writes.length > 1 ? "these writes" : "this write"} again`),
    other_runs.length > 0 && hazards(`The fork could repeat the writes of ${plural(other_runs.length, "other run")}`, other_runs, other),
    other_runs.length > 0 && consent(`Go ahead alongside ${other_runs.length > 1 ? "these runs" : "that run"}`),
    needs_choice && h("div", { class: "stack tight", role: "radiogroup", "aria-label": "What becomes of this run" },
      h("p", {}, "This run has not ended, so it could make the same writes as the fork."),
      option("replace", "Replace it: abandon this run first"),
      option("keep", "Keep both: each may make the writes"),
    ),
  ];
}
