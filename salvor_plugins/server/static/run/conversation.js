// What an agent was told and what it said: its last request, rebuilt by the server, and the reply.

import { get } from "../lib/api.js";
import { fill, h, refill, syncList } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { asText, parse } from "../lib/json.js";
import { paced } from "../lib/timing.js";
import { longText, valueView } from "../lib/value.js";
import { button, empty, loading } from "../lib/widgets.js";

const RECENT = 100;

export function conversationPanel({ runId, record, signal }) {
  let [talk, asked, limit] = [undefined, undefined, RECENT];
  const picker = h("select", { "aria-label": "Conversation", onchange: update });
  const toolbar = h("div", { class: "toolbar" }, picker);
  const [top, messages, reply] = [h("div", { class: "stack" }), h("div", { class: "stack" }), h("div", { class: "stack" })];

  const load = paced(300, signal, async () => {
    const [own, call] = [talk, talk.calls.at(-1)];
    const request = await get(`runs/${runId}/requests/${call.seq}`, {}, signal).catch((error) => ({
      problem: error.message,
      messages: own.calls.filter((c) => c.response && c !== call).map((c) => ({ role: "assistant", content: c.response.content })),
    }));
    own.loaded = { ...request, call };
    update();
  });

  function update() {
    toolbar.hidden = record.talks.length < 2;
    for (let i = picker.length; i < record.talks.length; i++) {
      picker.append(h("option", {}, record.talks[i].label || `Conversation ${i + 1}`));
    }
    talk = record.talks[picker.selectedIndex];
    if (!talk) return refill(top, "none", () => empty("No conversation", "This run has not called a model."));
    if (asked !== talk.calls.at(-1)) {
      asked = talk.calls.at(-1);
      load();
    }
    const { system, problem, call, messages: all = [] } = talk.loaded ?? {};
    const first = Math.max(0, all.length - limit);
    refill(top, [picker.selectedIndex, !call, problem, first].join(), () => [
      !call && loading(),
      problem && h("p", { class: "error-text" }, `Only the model’s replies can be shown. ${problem}`),
      system && h("details", { class: "fold" }, h("summary", {}, "System prompt"), h("p", { class: "prose" }, longText(asText(system)))),
      first > 0 && button(`Show earlier messages (${count(first)})`, showEarlier, "quiet"),
    ]);
    const indexes = all.slice(first).map((_, i) => first + i);
    syncList(messages, indexes, (i) => `${picker.selectedIndex} ${!problem} ${i}`, (i) => messageView(all[i]));
    refill(reply, [call?.seq, call?.status, call?.draft].join(), () => call && replyView(call));
  }
  function showEarlier() {
    limit += RECENT;
    update();
  }
  return { element: h("div", {}, toolbar, h("div", { class: "talk" }, top, messages, reply)), update };
}

function replyView(call) {
  if (call.response) return messageView({ role: "assistant", content: call.response.content }, call.agent);
  const isOpen = call.status === "open";
  const text = isOpen ? (call.draft ?? "") : (call.error ?? "The run ended before this reply.");
  const kept = call.text ? [textView(call.text)] : [];
  return message(call.agent ?? "Model", "assistant", [...kept, h("p", { class: isOpen ? "prose writing" : "error-text" }, text)]);
}

function messageView({ role, content }, speaker = "Model") {
  const blocks = typeof content === "string" ? [{ type: "text", text: content }] : content;
  if (role === "assistant") return message(speaker, role, blocks.map((block) => blockView(block)));
  const isResults = blocks.every((block) => block.type === "tool_result");
  return message(isResults ? "Tools" : "User", isResults ? "results" : "user", blocks.map((block) => blockView(block, true)));
}

function message(speaker, style, content) {
  return h("div", { class: `message ${style}` }, h("h3", {}, speaker), fill(h("div", { class: "stack tight" }), content));
}

/** One content block. With `isData`, text that is a JSON object or list is shown as a tree. */
export function blockView(block, isData = false) {
  if (block.type === "text") return textView(block.text ?? "", isData);
  if (block.type === "tool_use") {
    return h("div", { class: "stack tight" }, h("p", { class: "muted" }, "Calls ", h("code", {}, block.name)), valueView(block.input));
  }
  if (block.type === "tool_result" && Array.isArray(block.content)) return block.content.map((inner) => blockView(inner, true));
  if (block.type === "tool_result") {
    return block.is_error ? h("p", { class: "error-text" }, longText(block.content)) : textView(block.content, true);
  }
  const content = block.thinking ? h("p", { class: "prose muted" }, longText(block.thinking)) : valueView(block);
  return h("details", { class: "fold" }, h("summary", {}, String(block.type)), content);
}

function textView(text, isData) {
  try {
    if (isData && /^[[{]/.test(text)) return valueView(parse(text));
  } catch {
    // It only began like JSON.
  }
  return h("p", { class: "prose" }, longText(text));
}
