// One card for each thing that a run needs from a person. The inbox and a run's page share them.

import { post } from "../lib/api.js";
import { h, newId, refill, syncList } from "../lib/dom.js";
import { count, duration, money, programName, shortId } from "../lib/format.js";
import { isObject } from "../lib/json.js";
import { plain, propertiesOf, schemaField } from "../lib/schema-form.js";
import { longText, valueView } from "../lib/value.js";
import { actionForm, badge, button, facts, hasEnded, isHeld, labelChips, section, time, toast } from "../lib/widgets.js";

export const FOR_PEOPLE = ["gate", "ask", "tool", "approval", "budget", "failure"];

const BUDGETS = {
  steps: { name: "step", key: "steps", label: "More steps", type: "integer", show: count },
  tokens: { name: "token", key: "tokens", label: "More tokens", type: "integer", show: count },
  cost_usd: { name: "cost", key: "cost_usd", label: "More US dollars", type: "number", show: money },
  wall_time: { name: "time", key: "wall_time_seconds", label: "More seconds", type: "number", show: (s) => duration(s * 1000) },
};

export function tasksOf(run, kinds = FOR_PEOPLE) {
  const task = (id, describe, subject) => ({ key: `${run.run} ${id}`, run, describe, subject });
  const describers = { budget: overBudget, failure: failed, signal: signalWanted };
  return [
    ...run.doubts.map((doubt) => task(doubt.seq, inDoubt, doubt)),
    ...(isHeld(run) ? [task(`held ${run.held}`, held, run)] : []),
    ...run.waits.filter((wait) => kinds.includes(wait.kind)).map((wait) => task(wait.id, describers[wait.kind] ?? question, wait)),
  ];
}

/** Returns {element, show}. A card that stays in the list keeps what was typed into it. */
export function taskList({ size, withRun, onDone }) {
  const [cards, more] = [h("div", { class: "stack" }), h("div", {})];
  let [limit, current] = [size, []];
  const answered = new Set(); // A reply that was already on its way may still list these.
  function show(given) {
    const tasks = (current = given.filter((task) => !answered.has(task.key)));
    syncList(cards, tasks.slice(0, limit), (task) => task.key, (task) => card(task, withRun, finish));
    const left = tasks.length - limit;
    refill(more, left, () => left > 0 && button(`Show more (${count(left)} left)`, showMore));
  }
  function showMore() {
    limit += 50;
    show(current);
  }
  function finish(task, element) {
    const next = element.nextSibling ?? element.previousSibling ?? document.getElementById("view");
    if (task.describe !== held) answered.add(task.key);
    show(current.filter((other) => other.key !== task.key));
    // Neither a double click nor a repeated key press must answer the card that moves up.
    cards.inert = true;
    setTimeout(() => {
      cards.inert = false;
      // Whoever has moved on in the meantime keeps their place.
      if (document.activeElement === document.body) next.focus({ preventScroll: true });
    }, 400);
    onDone();
  }
  return { element: h("div", { class: "stack tasks" }, cards, more), show };
}

function card(task, withRun, finish) {
  const { run, subject } = task;
  const send = async (path, body, receipt) => {
    await post(`runs/${run.run}/${path}`, body);
    toast(receipt);
    finish(task, element);
  };
  const { kind, tone, title, evidence, form } = task.describe(subject, send, run);
  const [id, since] = [newId(), subject.opened_at ?? subject.recorded_at ?? run.last_recorded_at];
  const element = h("article", { class: `card task ${tone}`, tabindex: -1, "aria-labelledby": id },
    h("header", {},
      h("div", { class: "about" },
        badge(kind, tone),
        withRun && h("a", { href: `#/runs/${run.run}` }, programName(run), " ", h("code", {}, shortId(run.run))),
        subject.node && h("span", {}, "at ", h("code", {}, subject.node)),
        withRun && labelChips(run),
        h("span", { class: "when" }, time(since), subject.deadline && [subject.kind === "failure" ? " · retries " : " · expires ", time(subject.deadline)]),
      ),
      h("h2", { id }, withCode(title)),
    ),
    h("div", { class: "task-body" }, evidence && h("div", { class: "stack" }, evidence), form),
  );
  return element;
}

/** Salvor's own sentences put names between backticks. */
function withCode(text) {
  if (text.length > 600) return longText(text, 600);
  return text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? h("code", {}, part) : part));
}

const advice = (text) => h("p", { class: "muted" }, text);
const errorText = (text) => h("p", { class: "error-text" }, longText(text));

function question(wait, send) {
  const answer = (input, receipt) => send(`waits/${wait.id}`, { input }, receipt);
  const schema = plain(wait.input_schema);
  const properties = propertiesOf(schema);
  const verdict = Object.hasOwn(properties, "approved") && plain(properties.approved, wait.input_schema);
  const hasVerdict = verdict && !verdict.enum && (verdict.type ?? "boolean") === "boolean";
  const isYesOrNo = schema.type === "boolean";
  const isOpenGate = wait.kind === "gate" && !Object.keys(properties).length && !schema.enum && (schema.type ?? "object") === "object";
  let form;
  if (hasVerdict || isYesOrNo || isOpenGate) {
    const label = "Further keys of the answer";
    const rest = isYesOrNo ? null : schemaField(wait.input_schema, { label, omit: "approved", required: hasVerdict });
    const decide = (approved) => {
      const fields = rest?.read() ?? {};
      if (!isObject(fields)) throw new Error(`${label} must be a JSON object.`);
      return answer(isYesOrNo ? approved : { ...fields, approved }, approved ? "Approved" : "Refused");
    };
    form = actionForm(rest?.element, [
      { label: "Approve", style: "primary", run: () => decide(true) },
      { label: "Refuse", style: "danger", skipChecks: true, run: () => decide(false) },
    ]);
  } else {
    const field = schemaField(wait.input_schema, { label: "Answer" });
    form = actionForm(field.element, [{ label: "Send answer", style: "primary", run: () => answer(field.read(), "Answer sent") }]);
  }
  const isCall = wait.kind === "approval";
  const value = isCall ? wait.value.input : wait.value;
  return {
    kind: hasVerdict || isYesOrNo || isOpenGate ? "Approval" : "Question",
    tone: "waiting",
    title: isCall ? `Allow this call of \`${wait.value.tool}\`?` : wait.reason,
    evidence: value === null ? null : section(isCall ? "Arguments" : "Under review", valueView(value)),
    form,
  };
}

function overBudget(wait, send) {
  const { budget, observed } = wait.value;
  if (!Object.hasOwn(BUDGETS, budget.kind)) return question(wait, send);
  const { name, key, label, type, show } = BUDGETS[budget.kind];
  const enough = Math.max(budget.limit, 2 * (observed - budget.limit)) || 1;
  const suggestion = type === "integer" ? Math.ceil(enough) : Number(enough.toPrecision(2));
  const field = schemaField({ type, minimum: 0, default: suggestion }, { label });
  const extend = () => send(`waits/${wait.id}`, { input: { extend: { [key]: field.read() } } }, "Budget extended");
  return {
    kind: "Budget",
    tone: "waiting",
    title: `The ${name} budget is used up`,
    evidence: facts([["Limit", show(budget.limit)], [key === "cost_usd" ? "With the next call, at most" : "Used", show(observed)]], "figures"),
    form: actionForm(field.element, [{ label: "Extend and go on", style: "primary", run: extend }]),
  };
}

function failed(wait, send) {
  const evidence = section("Error", errorText(wait.reason));
  if (wait.value?.performed) {
    const field = schemaField(wait.input_schema, { label: "Output to record instead" });
    const run = () => send(`waits/${wait.id}`, { input: field.read() }, "Output recorded");
    const form = actionForm(field.element, [{ label: "Record and go on", style: "primary", run }]);
    return { kind: "Failure", tone: "bad", title: "A write happened, but its output is unusable", evidence, form };
  }
  if (wait.value?.kind === "cut_off") {
    const limit = wait.input_schema.properties.max_response_tokens;
    const field = schemaField({ ...limit, default: 2 * (limit.minimum - 1) }, { label: "Most tokens in the reply" });
    const run = () => send(`waits/${wait.id}`, { input: { max_response_tokens: field.read() } }, "Asking again");
    const form = actionForm(field.element, [{ label: "Ask again", style: "primary", run }]);
    return { kind: "Failure", tone: "bad", title: "A reply was cut off", evidence, form };
  }
  const retry = { label: "Retry", style: "primary", run: () => send(`waits/${wait.id}`, {}, "Retrying") };
  return {
    kind: "Failure",
    tone: "bad",
    title: { model: "A model call failed", empty: "The model gave no answer" }[wait.value?.kind] ?? "A step failed",
    evidence,
    form: actionForm(advice("Only the failed call is made again. What has finished is kept."), [retry]),
  };
}

function inDoubt(doubt, send, run) {
  const output = schemaField(true, { label: "Its output, if it happened", required: false });
  const settle = (verdict) => send("resolve", { seq: doubt.seq, ...verdict }, "Settled");
  const next = hasEnded(run) ? "The run has ended, so this only sets the record straight." : "If it did not happen, it is made again.";
  return {
    kind: "Write in doubt",
    tone: "bad",
    title: `Did \`${doubt.tool}\` happen?`,
    evidence: [
      section("Arguments", valueView(doubt.input)),
      section("Why it is unknown", errorText(doubt.error)),
      doubt.idempotency_key && section("Idempotency key", h("code", { class: "muted" }, doubt.idempotency_key)),
    ],
    form: actionForm([advice(`Look in the system that it writes to. ${next}`), output.element], [
      { label: "It happened", run: () => settle({ output: output.read() ?? null }) },
      { label: "It did not happen", run: () => settle({ performed: false }) },
    ]),
  };
}

function held(run, send) {
  const again = { label: "Try again", style: "primary", run: () => send("recover", {}, "Trying again") };
  return {
    kind: "Held",
    tone: "bad",
    title: "This run cannot go on",
    evidence: section("Cause", errorText(run.held)),
    form: actionForm(advice("Nothing is lost. Once the cause is fixed, it goes on from where it stopped."), [again]),
  };
}

function signalWanted(wait, send) {
  const payload = schemaField(true, { label: "Payload", required: false });
  const run = () => send("signals", { name: wait.value, payload: payload.read() }, "Signal sent");
  const form = actionForm(payload.element, [{ label: "Send signal", run }]);
  return { kind: "Signal", tone: "idle", title: `Waiting for the signal \`${wait.value}\``, evidence: null, form };
}
