/** The list of chats, and the warning about one that could not be saved. */

import { deleteChat, saveAgain, startNewChat } from "./chats.js";
import { button, byId, element, focusPrompt, setText } from "./dom.js";
import { onChange, state } from "./state.js";
import { exportChat, importChats } from "./transfer.js";

let shown = "";

function closeSidebar() {
  byId("sidebar").togglePopover(false);
}

function unsavedChats() {
  return [...state.active].filter(({ saveError }) => saveError);
}

/** @param {{id: string, title: string}} chat */
function listItem({ id, title }) {
  const link = Object.assign(element("a", "", title), { href: `#${id}`, title });
  link.onclick = closeSidebar;
  if (id === state.chat.id) link.ariaCurrent = "page";
  const remove = () => confirm(`Delete “${title}”? This cannot be undone.`) && deleteChat(id);
  return element(
    "li",
    "",
    link,
    button("Export", () => exportChat({ id, title })),
    button("Delete", remove),
  );
}

function update() {
  const unsaved = unsavedChats();
  const saved = state.saved.filter(({ id }) => !unsaved.some((chat) => chat.id === id));
  const chats = [...unsaved, ...saved.toSorted((a, b) => b.updated - a.updated)];
  // A streaming reply is saved again and again, and a new list would take away the focus.
  const listing = JSON.stringify([state.chat.id, chats.map(({ id, title }) => [id, title])]);
  if (listing !== shown) byId("chats").replaceChildren(...chats.map(listItem));
  shown = listing;

  const [first] = unsaved;
  byId("unsaved").hidden = !first;
  if (first) setText(byId("unsaved-text"), `“${first.title}” is not saved: ${first.saveError}`);
}

export function setUpSidebar() {
  onChange(update);
  byId("new-chat").onclick = () => {
    startNewChat();
    closeSidebar();
    focusPrompt();
  };
  const files = byId("import-files", HTMLInputElement);
  byId("import").onclick = () => files.click();
  files.onchange = () => {
    importChats([...(files.files ?? [])]);
    files.value = "";
    closeSidebar();
  };
  byId("export-unsaved").onclick = () => unsavedChats().forEach(exportChat);
  byId("save-again").onclick = saveAgain;
}
