// A JSON value of any size as a tree. What is closed or cut off is built only when asked for.

import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { isLongInteger, isObject } from "./json.js";
import { button, inBatches, toast } from "./widgets.js";

const OPEN_ROWS = 40; // Rows that are shown before nested values start out closed.
const BATCH = 50;

export function valueView(value) {
  const copy = async () => {
    await navigator.clipboard.writeText(JSON.stringify(value, null, 2));
    toast("Copied as JSON");
  };
  const copier = navigator.clipboard && button("Copy", copy, "quiet copy");
  return h("div", { class: "value" }, tree(value, { rows: OPEN_ROWS }), copier);
}

export function longText(text, length = 2000) {
  if (text.length <= length) return text;
  const more = button(`Show more (${count(text.length - length)} characters left)`, () => {
    more.replaceWith(...[longText(text.slice(length), 100_000)].flat());
  }, "quiet more");
  return [text.slice(0, length), more];
}

const keysOf = (value) => (isObject(value) || Array.isArray(value) ? Object.keys(value) : []);

function tree(value, budget) {
  const keys = keysOf(value);
  if (!keys.length) return scalar(value);
  budget.rows -= Math.min(keys.length, BATCH);
  return h("div", { class: "tree" }, inBatches(keys, BATCH, (key) => row(key, value[key], budget)));
}

function row(key, value, budget) {
  const name = h("span", { class: "key" }, `${key}:`);
  const size = keysOf(value).length;
  if (!size) return h("div", { class: "pair" }, name, scalar(value));
  const note = h("span", { class: "muted" }, plural(size, Array.isArray(value) ? "item" : "key"));
  const branch = h("details", {}, h("summary", {}, name, note));
  if (size <= budget.rows) {
    branch.open = true;
    branch.append(tree(value, budget));
  } else {
    const open = () => branch.append(tree(value, { rows: OPEN_ROWS }));
    branch.addEventListener("toggle", open, { once: true });
  }
  return branch;
}

function scalar(value) {
  if (typeof value === "string" && value) return h("span", { class: "string" }, longText(value));
  const style = typeof value === "number" || isLongInteger(value) ? "number" : "literal";
  return h("span", { class: style }, JSON.stringify(value));
}
