/** What the page shows. Whatever changes it calls `changed`, and each view then updates itself. */

/** @import { Content } from "./chat-file.js" */
/** @import { Model } from "./api.js" */
/** @import { Summary } from "./storage.js" */

import { readSettings } from "./chat-file.js";
import { recall, remember } from "./storage.js";

export class Chat {
  id = newId();
  revision = 0;
  /** @type {AbortController | null} Stops the reply in progress. */
  running = null;
  /** Why the last reply failed. */
  failure = "";
  /** Whether it has changes that are not stored yet. */
  dirty = false;
  saving = false;
  /** Why the last save failed. */
  saveError = "";
  deleted = false;

  /** @param {Content} content */
  constructor({ title, model, settings, messages }) {
    this.title = title;
    this.model = model;
    this.settings = settings;
    this.messages = messages;
  }
}

export const state = {
  chat: newChat(),
  /** @type {Summary[]} */
  saved: [],
  /** @type {Set<Chat>} Those with a reply in progress or unsaved changes, on screen or not. */
  active: new Set(),
  /** @type {Model[]} */
  models: [],
  needsKey: false,
  /** Why the server's models cannot be listed. */
  serverProblem: "",
};

/** @type {(() => void)[]} */
const views = [];

/** @param {() => void} update */
export function onChange(update) {
  views.push(update);
}

export function changed() {
  for (const update of views) update();
}

/**
 * The chat's own model, or the server's first if it no longer has that one.
 * @param {Chat} chat
 */
export function modelOf(chat) {
  return state.models.find(({ id }) => id === chat.model) ?? state.models.at(0);
}

/**
 * A model's id without its owner, unless another model has that name too.
 * @param {string} id
 */
export function shortName(id) {
  const name = id.slice(id.lastIndexOf("/") + 1);
  const isShared = state.models.some(
    (other) => other.id !== id && `/${other.id}`.endsWith(`/${name}`),
  );
  return isShared ? id : name;
}

/** `crypto.randomUUID` is missing over plain HTTP. */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** It starts with the model and the settings that were last chosen. */
export function newChat() {
  let settings = {};
  try {
    settings = readSettings(JSON.parse(recall("localStorage", "settings")));
  } catch {
    // None were chosen yet.
  }
  return new Chat({ title: "", model: recall("localStorage", "model"), settings, messages: [] });
}

/** @param {Chat} chat */
export function rememberChoices(chat) {
  remember("localStorage", "model", chat.model);
  remember("localStorage", "settings", JSON.stringify(chat.settings));
}
