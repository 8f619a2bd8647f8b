/** Requests to the server. Their paths are relative, so the page works under a proxy's prefix. */

import { recall, remember } from "./storage.js";

/**
 * @typedef {object} Model What it can do is unknown until it is loaded.
 * @property {string} id
 * @property {string} purpose
 * @property {number} [max_model_len]
 * @property {boolean} [has_chat_template]
 * @property {boolean} [takes_pictures]
 * @property {boolean} [thinks]
 *
 * @typedef {object} Chunk
 * @property {string} [model]
 * @property {Choice[]} choices
 * @property {Usage} [usage]
 *
 * @typedef {object} Choice
 * @property {{content?: string, reasoning_content?: string}} delta
 * @property {string} [finish_reason]
 *
 * @typedef {object} Usage
 * @property {number} total_tokens
 * @property {number} completion_tokens
 * @property {{decode_tokens_per_s: number}} extra
 */

export class ServerError extends Error {
  /** @param {{message: string, code?: string}} error */
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

let apiKey = recall("sessionStorage", "key");

/**
 * Throws for a key that no HTTP header can carry.
 * @param {string} key
 */
export function useKey(key) {
  const [odd] = key.match(/[^\x20-\x7e\xa1-\xff]/u) ?? [];
  if (odd) {
    throw new Error(`An API key cannot hold “${odd}”. Check the keyboard layout, and retry.`);
  }
  apiKey = key;
  remember("sessionStorage", "key", key);
}

/**
 * A POST of `body` if there is one.
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
export async function request(path, body, signal) {
  const headers = new Headers({ "content-type": "application/json" });
  if (apiKey) headers.set("authorization", `Bearer ${apiKey}`);
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    const message = apiKey ? "That API key is wrong." : "This server needs an API key.";
    throw new ServerError({ message, code: "invalid_api_key" });
  }
  const answer = await response.json().catch(() => null);
  const message = `The server answered with status ${response.status}. Try again.`;
  throw new ServerError({ message, ...answer?.error });
}

/**
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(body, signal) {
  const streaming = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streaming, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const read = await reader?.read().catch(() => undefined);
    if (!read || read.done) throw new Error("The connection ended before the reply was complete.");
    const lines = (unread + read.value).split("\n");
    unread = lines.pop() ?? "";
    // The other lines are empty, or comments that keep the connection alive.
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error);
      yield chunk;
    }
  }
}
