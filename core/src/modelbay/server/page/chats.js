/** Opening, saving and deleting chats, in step with the other tabs. The URL names the open one. */

/** @import { Content } from "./chat-file.js" */

import { fromFile, toFile } from "./chat-file.js";
import { messageOf, notify } from "./dom.js";
import { Chat, changed, newChat, newId, state } from "./state.js";
import { listChats, readChat, removeChat, writeChat } from "./storage.js";

const otherTabs = new BroadcastChannel("modelbay.chats");
let askedToPersist = false;

/** @param {string} id */
export function activeChat(id) {
  return [...state.active].find((chat) => chat.id === id);
}

/** @param {Chat} chat */
function show(chat) {
  state.chat = chat;
  changed();
}

export function startNewChat() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  notify("");
  show(newChat());
}

async function openFromUrl() {
  const id = location.hash.slice(1);
  if (id === state.chat.id) return;
  let chat = activeChat(id);
  try {
    if (id) chat ??= await load(id);
    notify(id && !chat ? "That chat is not in this browser. It may have been deleted." : "");
  } catch (error) {
    notify(`That chat cannot be opened, but Export may recover it. ${messageOf(error)}`);
  }
  if (id === location.hash.slice(1)) show(chat ?? newChat());
}

/** @param {string} id */
async function load(id) {
  const [summary, file] = await readChat(id);
  if (!summary) return undefined;
  try {
    return Object.assign(new Chat(fromFile(file)), { id, revision: summary.revision });
  } catch (error) {
    throw new Error(`It ${messageOf(error)}`);
  }
}

async function refreshList() {
  try {
    state.saved = await listChats();
  } catch (error) {
    notify(`The saved chats cannot be read (${messageOf(error)}). Allow this site to store data.`);
  }
  changed();
}

/**
 * Stores the chat. Calls that come during a write are served by one more write.
 * A failure is left in `saveError`, and the chat stays in memory.
 * @param {Chat} chat
 */
export async function save(chat) {
  if (chat.deleted || !chat.messages.length) return changed();
  chat.title ||= titleOf(chat);
  chat.dirty = true;
  state.active.add(chat);
  showInUrl(chat);
  changed();
  if (chat.saving) return;
  chat.saving = true;
  try {
    while (chat.dirty && !chat.deleted) {
      chat.dirty = false;
      await write(chat);
    }
    chat.saveError = "";
  } catch (error) {
    const full = error instanceof DOMException && error.name === "QuotaExceededError";
    chat.dirty = true;
    chat.saveError = full
      ? "the browser's storage is full. Export it, or delete other chats."
      : `the browser refused (${messageOf(error)}). Export it, or allow this site to store data.`;
  }
  chat.saving = false;
  if (!chat.dirty && !chat.running) state.active.delete(chat);
  changed();
}

/** @param {Chat} chat */
async function write(chat) {
  const { id, title, revision } = chat;
  if (await writeChat({ id, title, updated: Date.now(), revision: revision + 1 }, toFile(chat))) {
    chat.revision += 1;
    otherTabs.postMessage(id);
  } else {
    Object.assign(chat, { id: newId(), title: `${title} (copy)`, revision: 0, dirty: true });
    showInUrl(chat);
    notify("Another tab changed this chat too. Both versions are kept, and this one is the copy.");
  }
  if (!askedToPersist) navigator.storage?.persist?.(); // Or a browser short of room may evict them.
  askedToPersist = true;
  await refreshList();
}

/** @param {Chat} chat */
function showInUrl(chat) {
  const hash = `#${chat.id}`;
  if (chat === state.chat && location.hash !== hash) history.replaceState(null, "", hash);
}

/** @param {Content} chat */
export function titleOf(chat) {
  const words = chat.messages[0].text.trim().replace(/\s+/g, " ");
  return words.slice(0, 80).toWellFormed() || "A picture";
}

/** @param {string} id */
export async function deleteChat(id) {
  const chat = id === state.chat.id ? state.chat : activeChat(id);
  if (chat) {
    chat.deleted = true;
    chat.running?.abort();
    state.active.delete(chat);
    if (chat === state.chat) startNewChat();
  }
  try {
    await removeChat(id);
    otherTabs.postMessage(id);
  } catch (error) {
    notify(`The chat could not be deleted (${messageOf(error)}). Reload, and try again.`);
  }
  await refreshList();
  saveAgain(); // There may be room now.
}

export function saveAgain() {
  for (const chat of state.active) if (chat.saveError) save(chat);
}

/** @param {string} id */
async function followOtherTab(id) {
  await refreshList();
  const { chat } = state;
  if (id !== chat.id) return;
  const stored = await load(id).catch(() => chat);
  // What this tab is working on is not replaced. Its next save then makes a copy.
  if (chat !== state.chat || state.active.has(chat) || document.querySelector("#log form")) return;
  if (!stored) notify("Another tab deleted this chat. If you go on with it, it is saved again.");
  else if (stored.revision > chat.revision) show(stored);
}

export async function setUpChats() {
  otherTabs.onmessage = ({ data }) => followOtherTab(data);
  addEventListener("hashchange", openFromUrl);
  addEventListener("beforeunload", (event) => {
    if (state.active.size) event.preventDefault();
  });
  await openFromUrl();
  await refreshList();
}
