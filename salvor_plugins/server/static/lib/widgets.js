// The small parts that every view uses.

import { fill, h, newId } from "./dom.js";
import { count, fromNow, moment, words } from "./format.js";

const STATES = {
  running: ["Running", "active"],
  awaiting_model: ["Calling model", "active"],
  awaiting_tool: ["Calling tool", "active"],
  suspended: ["Waiting", "waiting"],
  budget_exceeded: ["Over budget", "waiting"],
  needs_reconciliation: ["In doubt", "bad"],
  sleeping: ["Sleeping", "idle"],
  completed: ["Completed", "good"],
  failed: ["Failed", "bad"],
  abandoned: ["Abandoned", "idle"],
};

export const hasEnded = (run) => ["completed", "failed", "abandoned"].includes(run.status.state);
export const isHeld = (run) => Boolean(run.held) && run.driver !== "attached";
export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);

export function stateBadge(run) {
  if (isHeld(run)) return badge("Held", "bad");
  return badge(...(STATES[run.status.state] ?? [words(run.status.state), "idle"]));
}

export function labelChips(run) {
  const isTitle = (key) => key === "name" && run.kind === "graph";
  return Object.entries(run.labels ?? {}).filter(([key]) => !isTitle(key)).map(([key, value]) => {
    const href = `#/runs?${new URLSearchParams({ label: `${key}=${value}` })}`;
    return h("a", { class: "chip", href, title: `${key}=${value}` }, h("span", {}, key), value);
  });
}

export function time(at) {
  return h("time", { datetime: at, title: moment(at) }, fromNow(at));
}

setInterval(() => {
  for (const element of document.querySelectorAll("time")) {
    element.textContent = fromNow(element.dateTime);
  }
}, 20_000);

export function button(label, onclick, style = "") {
  return h("button", { type: "button", class: style, onclick }, label);
}

export const loading = () => h("p", { class: "loading", role: "status" }, "Loading…");

export function empty(title, ...advice) {
  return h("div", { class: "empty" }, h("h2", {}, title), h("p", {}, advice));
}

export function failure(error, retry) {
  const title = [400, 404].includes(error.status) ? "Not found" : "This could not be loaded";
  const again = retry && button("Try again", retry);
  return h("div", { class: "empty", role: "alert" }, h("h2", {}, title), h("p", {}, error.message), again);
}

export function section(title, ...content) {
  return h("section", { class: "part" }, h("h3", {}, title), content);
}

/** A description list from [term, value] pairs, without those that have no value. */
export function facts(pairs, style = "facts") {
  const known = pairs.filter(([, value]) => value != null && value !== false);
  return h("dl", { class: style }, known.map(([term, value]) => h("div", {}, h("dt", {}, term), h("dd", {}, value))));
}

/** The first items, and a button that brings the next ones. */
export function inBatches(items, size, make, from = 0) {
  const batch = items.slice(from, from + size).map((item, index) => make(item, from + index));
  const left = items.length - from - size;
  if (left <= 0) return batch;
  const more = button(`Show more (${count(left)} left)`, () => {
    more.replaceWith(...inBatches(items, size, make, from + size));
  }, "quiet more");
  return [...batch, more];
}

export function toast(text) {
  const note = h("p", {}, text);
  fill(document.getElementById("toasts"), note);
  setTimeout(() => note.remove(), 4000);
}

/**
 * A form whose buttons each run an action, once at a time, and which shows why one was refused.
 * An action is {label, run, style?, skipChecks?}. Enter in a field never presses a button.
 */
export function actionForm(content, actions) {
  const problem = h("div", { class: "problem", role: "alert" });
  let busy = false;
  async function perform(action) {
    if (busy || (!action.skipChecks && !form.reportValidity())) return;
    form.ariaBusy = busy = true;
    fill(problem);
    try {
      await action.run();
    } catch (error) {
      const violations = error.details?.violations;
      const lines = violations?.length ? violations.map((v) => `${v.path}: ${v.message}`) : [error.message];
      fill(problem, lines.map((line) => h("p", {}, line)));
    } finally {
      form.ariaBusy = busy = false;
    }
  }
  const buttons = actions.map((action) => button(action.label, () => perform(action), action.style));
  const onsubmit = (event) => event.preventDefault();
  const form = h("form", { onsubmit }, content, problem, h("div", { class: "actions" }, buttons));
  return form;
}

/** Opens a modal dialog. Returns it, with `body` to fill and `cancel`, an action that closes it. */
export function openDialog(title) {
  const [id, body] = [newId(), h("div", {})];
  const dialog = h("dialog", { "aria-labelledby": id, onclose: () => dialog.remove() }, h("h2", { id }, title), body);
  document.body.append(dialog);
  dialog.showModal();
  const close = () => dialog.close();
  return { body, close, cancel: { label: "Cancel", skipChecks: true, run: close } };
}

/** Moves focus among `items` with the arrow keys, and presses the one that it reaches. */
export function arrowKeys(event, items) {
  const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const next = items.at((items.indexOf(document.activeElement) + step) % items.length);
  next.focus();
  next.dispatchEvent(new MouseEvent("click"));
}
