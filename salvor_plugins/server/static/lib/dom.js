// Building elements. Strings always become text nodes, so nothing from a run is read as markup.

function build(element, props, children) {
  for (const [name, value] of Object.entries(props ?? {})) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function h(tag, props, ...children) {
  return build(document.createElement(tag), props, children);
}

export function svg(tag, props, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), props, children);
}

/** Replaces an element's children. Lists are flattened; null and false are left out. */
export function fill(element, ...children) {
  const fragment = new DocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) fragment.append(child);
  }
  element.replaceChildren(fragment);
  return element;
}

const shown = new WeakMap();

/** Fills an element only if `version` differs from last time, which keeps focus and selection. */
export function refill(element, version, make) {
  if (shown.get(element) === version) return;
  shown.set(element, version);
  fill(element, make());
}

const keyed = new WeakMap();

/** Shows one child for each item. A child whose key remains is kept, with what was typed in it. */
export function syncList(parent, items, keyOf, make) {
  const before = keyed.get(parent) ?? new Map();
  const now = new Map(items.map((item) => [keyOf(item), before.get(keyOf(item)) ?? make(item)]));
  for (const [key, child] of before) if (!now.has(key)) child.remove();
  let next = parent.firstChild;
  for (const child of now.values()) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  keyed.set(parent, now);
}

let ids = 0;
export const newId = () => `id${ids++}`;
