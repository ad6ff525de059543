// Calls to the server. Addresses are relative, so the page works under any prefix.

import { parse } from "./json.js";
import { sleep, whenVisible } from "./timing.js";

const TOKEN_KEY = `salvor token ${location.pathname}`;

class Session extends EventTarget {
  get token() {
    return localStorage.getItem(TOKEN_KEY);
  }

  set token(value) {
    if (value) localStorage.setItem(TOKEN_KEY, value.replace(/[^!-~]/g, ""));
    else localStorage.removeItem(TOKEN_KEY);
  }

  announce(name, detail) {
    this.dispatchEvent(new CustomEvent(name, { detail }));
  }
}

export const session = new Session();

async function send(path, params, options) {
  const pairs = Object.entries(params).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => [name, value]),
  );
  const headers = { "Content-Type": "application/json" };
  if (session.token) headers.Authorization = `Bearer ${session.token}`;
  let response;
  try {
    response = await fetch(`v1/${path}?${new URLSearchParams(pairs)}`, { ...options, headers });
  } catch (error) {
    if (options.signal?.aborted) throw error;
    session.announce("reachable", false);
    throw new Error("The server does not answer.");
  }
  session.announce("reachable", true);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  options.signal?.throwIfAborted();
  const message = body.error?.message ?? `The server answered with status ${response.status}.`;
  const error = Object.assign(new Error(message), body.error, { status: response.status });
  if (response.status === 401) session.announce("refused", error);
  throw error;
}

export async function get(path, params = {}, signal = undefined) {
  return parse(await (await send(path, params, { signal })).text());
}

export async function post(path, body = {}) {
  const response = await send(path, {}, { method: "POST", body: JSON.stringify(body) });
  return parse(await response.text());
}

async function* framesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let line = "";
  let name = "event";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = line + lines[0];
    line = lines.pop();
    const frames = [];
    for (const field of lines) {
      if (field.startsWith("event: ")) name = field.slice(7);
      else if (field.startsWith("data: ")) frames.push({ name, data: parse(field.slice(6)) });
      else if (!field) name = "event";
    }
    yield frames;
  }
}

/**
 * Passes a run's frames to `onFrames` until it ends, reconnecting from `cursor()`. A hidden tab
 * hangs up, because a browser allows only six connections to a server.
 */
export async function follow(runId, cursor, onFrames, signal) {
  while (!signal.aborted) {
    await whenVisible();
    const connection = new AbortController();
    const options = { signal: AbortSignal.any([signal, connection.signal]) };
    addEventListener("visibilitychange", () => connection.abort(), options);
    try {
      const params = { from_seq: cursor(), until_ended: true, sub_agents: true };
      for await (const frames of framesOf(await send(`runs/${runId}/live`, params, options))) {
        onFrames(frames);
        if (frames.at(-1)?.name === "end") return;
      }
    } catch (error) {
      if (error.status < 500) throw error;
    } finally {
      connection.abort();
    }
    await sleep(1000);
  }
}
