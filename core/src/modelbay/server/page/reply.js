/** Getting a reply: what is sent, what is left out to fit the model, and how the reply ended. */

/** @import { Model, Usage } from "./api.js" */
/** @import { Details, Message } from "./chat-file.js" */

import { ServerError, streamChat } from "./api.js";
import { newMessage, toApiMessage } from "./chat-file.js";
import { save, titleOf } from "./chats.js";
import { focusPrompt, messageOf, notify } from "./dom.js";
import { refreshModels } from "./models.js";
import { checkSettings } from "./settings.js";
import { Chat, changed, modelOf, state } from "./state.js";

const SAVE_EVERY_MS = 2000;
const UNSEEN_PICTURE = "[A picture, which you cannot see.]\n";

/**
 * Returns false if the message cannot be sent now.
 * @param {Chat} chat
 * @param {Message} message
 */
export function send(chat, message) {
  if (chat.running || !checkSettings()) return false;
  chat.messages.push(message);
  notify("");
  generate(chat);
  return true;
}

/**
 * Sends `message` in place of the one at `index`.
 * @param {Chat} chat
 * @param {number} index
 * @param {Message} message
 */
export function sendEdited(chat, index, message) {
  if (chat.running || !checkSettings()) return false;
  const branches = chat.messages.slice(index + 1).some(({ role }) => role === "user");
  if (branches) {
    const { model, settings, messages } = structuredClone(chat);
    save(new Chat({ title: `${chat.title} (before an edit)`, model, settings, messages }));
  }
  const renames = index === 0 && chat.title === titleOf(chat);
  chat.messages = [...chat.messages.slice(0, index), message];
  if (renames) chat.title = titleOf(chat);
  notify(branches ? "The chat as it was before this edit is kept in the list." : "");
  generate(chat);
  return true;
}

/**
 * Answers the last message again.
 * @param {Chat} chat
 */
export function regenerate(chat) {
  if (!chat.running && checkSettings()) generate(chat);
}

/** @param {Chat} chat */
async function generate(chat) {
  chat.running = new AbortController();
  const { signal } = chat.running;
  chat.failure = "";
  save(chat);
  const previous = chat.messages.findLast(({ role }) => role === "assistant");
  const replaced = previous === chat.messages.at(-1) ? chat.messages.pop() : undefined;
  const history = [...chat.messages];
  const reply = newMessage("assistant");
  reply.details.ending = "incomplete"; // What a reload in the middle of it finds.
  chat.messages.push(reply);
  changed();
  focusPrompt();
  try {
    await refreshModels(signal); // The server may have been restarted with others.
    const start = firstToSend(history, modelOf(chat), previous?.details, Boolean(replaced));
    await streamFitting(chat, history, start, reply, signal);
  } catch (error) {
    reply.details.ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) chat.failure = messageOf(error);
    if (!reply.text && !reply.thinking) chat.messages = replaced ? [...history, replaced] : history;
  }
  chat.running = null;
  save(chat);
}

/**
 * Where the last request began, if its model was the same. The prefix cache then still applies.
 * @param {Message[]} history
 * @param {Model | undefined} model
 * @param {Details | undefined} last
 * @param {boolean} regenerating
 */
function firstToSend(history, model, last, regenerating) {
  if (!last || last.model !== model?.id || last.context !== model?.max_model_len) return 0;
  const start = history.findIndex(({ role }, i) => role === "user" && i >= (last.left_out ?? 0));
  if (start < 0) return 0;
  return regenerating && last.ending === "context" ? (newerHalf(history, start) ?? start) : start;
}

/**
 * Where the newer half of the turns from `start` begins, unless only one is left.
 * @param {Message[]} history
 * @param {number} start
 */
function newerHalf(history, start) {
  const turns = history.flatMap(({ role }, i) => (role === "user" && i >= start ? [i] : []));
  return turns.length > 1 ? turns[Math.floor(turns.length / 2)] : undefined;
}

/**
 * Streams the reply, with as much of the history as the model takes.
 * @param {Chat} chat
 * @param {Message[]} history
 * @param {number} start
 * @param {Message} reply
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
async function streamFitting(chat, history, start, reply, signal) {
  const model = modelOf(chat);
  if (!model) throw new Error(state.serverProblem);
  chat.model = model.id;
  Object.assign(reply.details, { model: model.id, context: model.max_model_len, left_out: start });
  const body = requestBody(chat, model, history.slice(start));
  try {
    const { usage, cutOff } = await streamInto(chat, reply, body, signal);
    if (!model.max_model_len) await refreshModels(); // It was loaded for this request.
    const context = state.models.find(({ id }) => id === model.id)?.max_model_len;
    const isFull = (usage?.total_tokens ?? 0) >= (context ?? Infinity);
    const limit = !isFull ? "max_tokens" : newerHalf(history, start) ? "context" : "context_alone";
    Object.assign(reply.details, { context, ending: cutOff ? limit : undefined });
  } catch (error) {
    if (!(error instanceof ServerError) || reply.text || reply.thinking) throw error;
    if (error.code === "context_length_exceeded" || error.code === "request_too_large") {
      const later = newerHalf(history, start);
      if (later) return streamFitting(chat, history, later, reply, signal);
      throw tooLong(chat, model);
    }
    if (model.takes_pictures === undefined && history.some(({ pictures }) => pictures.length)) {
      await refreshModels(); // Only now that it is loaded is it known whether it takes them.
      const refused = modelOf(chat)?.takes_pictures === false;
      if (refused) return streamFitting(chat, history, start, reply, signal);
    }
    throw error;
  }
}

/**
 * @param {Chat} chat
 * @param {Model} model
 */
function tooLong(chat, { max_model_len }) {
  const size = max_model_len ? ` of ${max_model_len.toLocaleString("en")} tokens` : "";
  const other = chat.settings.system ? ", or shorten the system message in Settings" : "";
  return new Error(
    `This message does not fit in the model's context${size}. Press Edit and shorten it${other}.`,
  );
}

/**
 * @param {Chat} chat
 * @param {Model} model
 * @param {Message[]} history
 */
function requestBody(chat, model, history) {
  const { system, temperature, max_tokens, reasoning_effort } = chat.settings;
  /** @type {Message[]} */
  const turns = [];
  for (let message of history) {
    if (model.takes_pictures === false) {
      const text = UNSEEN_PICTURE.repeat(message.pictures.length) + message.text;
      message = { ...message, text, pictures: [] };
    }
    // Many templates refuse two messages of one role in a row, as after one that got no reply.
    const last = turns.at(-1);
    if (last?.role === message.role) {
      last.text += `\n\n${message.text}`;
      last.pictures = [...last.pictures, ...message.pictures];
    } else {
      turns.push({ ...message });
    }
  }
  return {
    model: model.id,
    messages: [
      ...(system ? [{ role: "system", content: system }] : []),
      ...turns.map(toApiMessage),
    ],
    temperature,
    max_tokens,
    reasoning_effort: model.thinks === false ? undefined : reasoning_effort,
  };
}

/**
 * @param {Chat} chat
 * @param {Message} reply
 * @param {object} body
 * @param {AbortSignal} signal
 */
async function streamInto(chat, reply, body, signal) {
  /** @type {Usage | undefined} */
  let usage;
  let [cutOff, chunks, began, savedAt] = [false, 0, 0, 0];
  for await (const chunk of streamChat(body, signal)) {
    const now = performance.now();
    for (const { delta, finish_reason } of chunk.choices) {
      reply.text += delta.content ?? "";
      reply.thinking += delta.reasoning_content ?? "";
      cutOff = finish_reason === "length";
      if (delta.content || delta.reasoning_content) chunks += 1;
      if (chunks) began ||= now;
    }
    usage = chunk.usage ?? usage;
    // Chunks stand in for tokens until the server's own count comes.
    reply.details.tokens = usage?.completion_tokens ?? chunks;
    reply.details.tokens_per_s =
      usage?.extra.decode_tokens_per_s ?? ((chunks - 1) * 1000) / (now - began + 1);
    reply.details.model = chunk.model ?? reply.details.model;
    if (chunks && now - savedAt > SAVE_EVERY_MS) {
      savedAt = now;
      save(chat);
    } else {
      changed();
    }
  }
  return { usage, cutOff };
}
