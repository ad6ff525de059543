import { session } from "../lib/api.js";
import { h } from "../lib/dom.js";

export function signInView(onSignedIn) {
  const wasRefused = Boolean(session.token);
  const input = h("input", { id: "token", type: "password", required: true, autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    session.token = input.value;
    onSignedIn();
  };
  return h("form", { class: "card sign-in", onsubmit },
    h("h1", {}, "Sign in"),
    h("p", { class: "muted" }, "Open the link that ", h("code", {}, "salvor serve"), " printed, or paste the server’s token."),
    h("div", { class: "field" }, h("label", { for: "token" }, "Token"), input),
    wasRefused && h("div", { class: "problem", role: "alert" }, h("p", {}, "The server does not accept that token. It may have restarted with a new one.")),
    h("button", { class: "primary" }, "Sign in"),
  );
}
