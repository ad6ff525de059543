// Chooses the view for the address, and keeps the header current.

import { get, session } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { every } from "./lib/timing.js";
import { empty, failure } from "./lib/widgets.js";
import { runView } from "./run/view.js";
import { countInbox, inboxView } from "./views/inbox.js";
import { runsView } from "./views/runs.js";
import { signInView } from "./views/sign-in.js";

const byId = (id) => document.getElementById(id);
const main = byId("view");
let leaving = new AbortController();

/** Ends the current view's requests and timers, and returns the signal for the next one's. */
function nextView() {
  leaving.abort();
  leaving = new AbortController();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  return leaving.signal;
}

function takeTokenFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  session.token = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", "#/runs");
}

async function route() {
  takeTokenFromLink();
  const signal = nextView();
  const [path, search] = location.hash.slice(2).split("?");
  const [section, runId] = (path || "runs").split("/");
  const params = new URLSearchParams(search);
  for (const name of ["runs", "inbox"]) {
    byId(`nav-${name}`).ariaCurrent = name === section ? "page" : null;
  }
  document.title = section === "inbox" ? "Inbox · Salvor" : "Runs · Salvor";
  if (section === "inbox") main.replaceChildren(inboxView(signal));
  else if (section !== "runs") main.replaceChildren(notFound());
  else main.replaceChildren(runId ? runView(runId, params, signal) : runsView(params, signal));
  main.focus({ preventScroll: true });
  scrollTo(0, 0);

  if (section !== "inbox") every(10_000, signal, () => countInbox(signal));
  byId("sign-out").hidden = !session.token;
  const about = await get("capabilities", {}, signal).catch(() => ({}));
  byId("user").textContent = about.user ?? "";
}

function notFound() {
  return empty("There is no such page", h("a", { href: "#/runs" }, "Go to the runs"));
}

session.addEventListener("refused", ({ detail: error }) => {
  nextView();
  byId("sign-out").hidden = byId("inbox-count").hidden = true;
  const needsToken = error.code === "unauthorized";
  main.replaceChildren(needsToken ? signInView(route) : failure(error, () => location.reload()));
  main.querySelector("input")?.focus();
});
session.addEventListener("reachable", ({ detail }) => (byId("offline").hidden = detail));
byId("sign-out").addEventListener("click", () => {
  session.token = null;
  route();
});
addEventListener("hashchange", route);
route();
