// Numbers, times and names as people read them.

const numbers = new Intl.NumberFormat();
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];

export const count = (n) => numbers.format(n);
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const shortId = (id) => id.replace("sha256:", "").slice(0, 8);
export const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export function words(name) {
  const text = name.replaceAll("_", " ");
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function money(usd) {
  if (usd > 0 && usd < 0.0001) return "<$0.0001";
  return `$${usd.toFixed(usd > 0 && usd < 0.1 ? 4 : 2)}`;
}

// A run's total, which leaves out the calls that had no known price.
export function runCost(run) {
  if (!run.unpriced_calls) return money(run.cost_usd);
  return run.cost_usd ? `${money(run.cost_usd)}+` : "unpriced";
}

export function duration(ms) {
  if (ms < 1) return "<1 ms";
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  if (ms < 59_950) return `${(ms / 1000).toFixed(1)} s`;
  const seconds = Math.round(ms / 1000);
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3600)];
  if (!hours) return `${minutes} min ${seconds % 60} s`;
  return hours < 24 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export function fromNow(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, length]) => Math.abs(seconds) >= length) ?? [];
  if (unit) return relative.format(Math.round(seconds / size), unit);
  return seconds > 5 ? "within a minute" : "just now";
}

/** What a run is a run of. A graph has no name, so its runs may carry one as a label. */
export function programName(run) {
  return run.name ?? (run.kind === "graph" ? run.labels?.name : undefined) ?? (run.kind === "flow" ? run.program : `${words(run.kind)} ${shortId(run.program)}`);
}
