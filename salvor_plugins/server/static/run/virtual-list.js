// A list box that builds only the rows in view, so its length does not matter.

import { h, newId, refill, syncList } from "../lib/dom.js";

const ROW = 32;
const SPARE = 8;

/** `version(item)` changes whenever `render(item)` would. Returns {element, show, choose}. */
export function virtualList({ label, render, version, onChoose }) {
  const id = newId();
  let [items, chosen] = [[], -1];
  const rows = h("div", { class: "rows" });
  const element = h("div", { class: "virtual", role: "listbox", tabindex: 0, "aria-label": label, onscroll: draw, onkeydown }, rows);
  new ResizeObserver(draw).observe(element);

  function draw() {
    const first = Math.max(0, Math.floor(element.scrollTop / ROW) - SPARE);
    const length = Math.min(items.length - first, Math.ceil(element.clientHeight / ROW) + 2 * SPARE);
    const indexes = Array.from({ length }, (_, i) => first + i);
    syncList(rows, indexes, (index) => index, (index) =>
      h("div", { id: `${id}-${index}`, class: "row", role: "option", "aria-posinset": index + 1, style: { top: `${index * ROW}px` }, onclick: () => choose(index) }),
    );
    indexes.forEach((index, i) => {
      const row = Object.assign(rows.children[i], { ariaSelected: String(index === chosen), ariaSetSize: items.length });
      refill(row, version(items[index]), () => render(items[index]));
    });
  }

  function choose(index) {
    if (!items.length) return;
    chosen = Math.max(0, Math.min(items.length - 1, index));
    element.scrollTop = Math.min(chosen * ROW, Math.max(element.scrollTop, (chosen + 1) * ROW - element.clientHeight));
    element.setAttribute("aria-activedescendant", `${id}-${chosen}`);
    draw();
    onChoose(items[chosen]);
  }

  function onkeydown(event) {
    const page = Math.floor(element.clientHeight / ROW);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[event.key];
    if (!step) return;
    event.preventDefault();
    choose(chosen + step);
  }

  function show(newItems) {
    const current = items[chosen];
    items = newItems;
    if (items[chosen] !== current) chosen = items.indexOf(current);
    rows.style.height = `${items.length * ROW}px`;
    draw();
  }
  return { element, show, choose };
}

/** A search box over a list that only grows. `matching()` gives the items whose text has the words. */
export function searchBox(label, items, textOf, onChange) {
  let [found, seen] = [[], 0];
  const oninput = () => {
    [found, seen] = [[], 0];
    onChange();
  };
  const element = h("input", { type: "search", placeholder: label, "aria-label": label, oninput });
  function matching() {
    const wanted = element.value.trim().toLowerCase();
    if (!wanted) return items;
    for (; seen < items.length; seen++) {
      if (textOf(items[seen]).toLowerCase().includes(wanted)) found.push(items[seen]);
    }
    return found;
  }
  return { element, matching };
}
