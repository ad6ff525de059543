// Everything that needs a person, across all runs: writes in doubt, then the rest.

import { get } from "../lib/api.js";
import { h, refill } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { every } from "../lib/timing.js";
import { button, empty, failure, loading } from "../lib/widgets.js";
import { FOR_PEOPLE, taskList, tasksOf } from "./tasks.js";

const RUNS_PER_PAGE = 25;
const MAX_EMPTY_PAGES = 5;

/** The tasks of at least `wanted` runs, if there are that many, and whether more may follow. */
async function readInbox(wanted, signal) {
  const tasks = [];
  let [runs, after, pagesLeft] = [0, undefined, MAX_EMPTY_PAGES * wanted / RUNS_PER_PAGE];
  do {
    const page = await get("waits", { kind: FOR_PEOPLE, limit: RUNS_PER_PAGE, after }, signal);
    for (const run of page.runs) {
      const own = (item) => item.run_id === run.run;
      tasks.push(tasksOf({ ...run, waits: page.waits.filter(own), doubts: page.doubts.filter(own) }));
    }
    [runs, after] = [runs + page.runs.length, page.next];
  } while (after && runs < wanted && --pagesLeft);
  const all = tasks.flat();
  const counter = document.getElementById("inbox-count");
  counter.textContent = `${count(all.length)}${after ? "+" : ""}`;
  counter.hidden = !all.length;
  return { tasks: all, hasMore: Boolean(after) };
}

export async function countInbox(signal) {
  await readInbox(RUNS_PER_PAGE, signal).catch(() => {}); // The view itself reports any trouble.
}

export function inboxView(signal) {
  let wanted = RUNS_PER_PAGE;
  const note = h("div", {}, loading());
  const list = taskList({ size: 50, withRun: true, onDone: load });

  async function load() {
    try {
      const { tasks, hasMore } = await readInbox(wanted, signal);
      list.show(tasks);
      refill(note, `${hasMore} ${!tasks.length}`, () => {
        if (hasMore) return button("Load more", loadMore);
        const advice = "Approvals, budgets to extend, writes in doubt and failed steps appear here.";
        return !tasks.length && h("div", { class: "card" }, empty("Nothing needs you", advice));
      });
    } catch (error) {
      if (!list.element.querySelector("article")) refill(note, error.message, () => failure(error, load));
    }
  }
  function loadMore() {
    wanted += RUNS_PER_PAGE;
    load();
  }
  every(3000, signal, load);
  return h("div", { class: "page narrow" }, h("h1", {}, "Inbox"), list.element, note);
}
