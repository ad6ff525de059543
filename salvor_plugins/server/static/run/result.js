// What went into a run, what came out, and the runs that were forked from it.

import { get } from "../lib/api.js";
import { fill, h, refill } from "../lib/dom.js";
import { shortId } from "../lib/format.js";
import { valueView } from "../lib/value.js";
import { section } from "../lib/widgets.js";

export function resultPanel({ runId, record, signal }) {
  const [output, forks] = [h("div", {}), h("div", { class: "stack" })];
  const note = (text) => h("p", { class: "muted" }, text);
  const link = (fork) => h("li", {},
    h("a", { href: `#/runs/${fork.run}` }, h("code", {}, shortId(fork.run))),
    ` from ${fork.from_node ?? `event ${fork.through_seq + 1}`}`,
  );
  get(`runs/${runId}/forks`, {}, signal).then(
    (found) => fill(forks, found.forks.length > 0 && section("Forks", h("ul", {}, found.forks.map(link)))),
    (error) => fill(forks, section("Forks", note(error.message))),
  );
  function update() {
    refill(output, record.endedAt ?? "open", () => {
      const end = record.events.findLast(({ event }) => event.kind === "RunCompleted");
      if (end) return valueView(end.event.payload.output);
      return note(record.endedAt === undefined ? "The run has not finished." : "The run ended without one.");
    });
  }
  const { input, budgets } = record.head;
  const limits = budgets && Object.fromEntries(Object.entries(budgets).filter(([, limit]) => limit !== null));
  const element = h("div", { class: "result" },
    section("Input", valueView(input)),
    section("Output", output),
    limits && section("Budgets", valueView(limits)),
    forks,
  );
  return { element, update };
}
