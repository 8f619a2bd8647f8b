/** Exporting a chat to a file, and importing one. */

import { fromFile, toFile, unusedSettings } from "./chat-file.js";
import { activeChat, save } from "./chats.js";
import { element, messageOf, notify } from "./dom.js";
import { Chat, state } from "./state.js";
import { readChat } from "./storage.js";

/**
 * A stored chat is exported as it is, so that even a damaged one can be recovered.
 * @param {{id: string, title: string}} chat
 */
export async function exportChat({ id, title }) {
  try {
    const active = activeChat(id);
    const file = active ? toFile(active) : (await readChat(id))[1];
    const blob = new Blob([JSON.stringify(file, null, 2)], { type: "application/json" });
    const link = element("a");
    link.download = `${
      title
        .match(/[\p{L}\p{M}\p{N}]+/gu)
        ?.slice(0, 6)
        .join("-") ?? "chat"
    }.json`;
    link.href = URL.createObjectURL(blob);
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  } catch (error) {
    notify(`The chat could not be exported (${messageOf(error)}). Reload, and try again.`);
  }
}

/**
 * Each becomes a new chat, so none that is saved is replaced.
 * @param {File[]} files
 */
export async function importChats(files) {
  const remarks = [];
  for (const file of files) {
    try {
      const json = await file.text().then(JSON.parse).catch(notJson);
      const chat = new Chat(fromFile(json));
      if (!chat.messages.length) throw new Error("has no messages. Choose another file.");
      state.chat = chat;
      await save(chat);
      const unused = unusedSettings(json).join(", ");
      if (unused) remarks.push(`${file.name} has settings that this page leaves out: ${unused}.`);
    } catch (error) {
      remarks.push(`${file.name} ${messageOf(error)}`);
    }
  }
  notify(remarks.join(" "));
}

function notJson() {
  throw new Error("cannot be read as JSON. Choose a file from Export or /save.");
}
