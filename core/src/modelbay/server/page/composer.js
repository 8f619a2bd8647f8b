/** The message box, with its pictures and its Send and Stop buttons. */

import { newMessage } from "./chat-file.js";
import { byId, focusPrompt, isSendKey, messageOf, notify } from "./dom.js";
import { scrollToEnd } from "./log.js";
import { Attachments, readPicture } from "./pictures.js";
import { send } from "./reply.js";
import { modelOf, onChange, state } from "./state.js";
import { recall, remember } from "./storage.js";

const prompt = byId("prompt", HTMLTextAreaElement);
const files = byId("files", HTMLInputElement);
const attachments = new Attachments(byId("attached"), update);
/** Resolves when the pictures that were added last have been read. */
let reading = Promise.resolve();

function update() {
  const { chat } = state;
  const textOnly = modelOf(chat)?.takes_pictures === false;
  const hasPictures = attachments.urls.length || chat.messages.some((m) => m.pictures.length);
  byId("attach").hidden = textOnly || !modelOf(chat);
  byId("unseen-pictures").hidden = !(textOnly && hasPictures);
  // Stop has a place of its own, so that the second click of a double click does not land on it.
  byId("send", HTMLButtonElement).disabled = Boolean(chat.running);
  byId("stop").hidden = !chat.running;
}

/** @param {Event} event */
async function submit(event) {
  event.preventDefault();
  await reading;
  if (!prompt.value.trim() && !attachments.urls.length) return;
  if (!send(state.chat, newMessage("user", prompt.value, attachments.urls))) return;
  prompt.value = "";
  rememberDraft();
  attachments.set([]);
  scrollToEnd();
}

function rememberDraft() {
  remember("sessionStorage", "draft", prompt.value);
}

/** @param {FileList | null} list */
function attach(list) {
  if (modelOf(state.chat)?.takes_pictures === false) {
    return notify("This is a text model. To add a picture, choose a vision model.");
  }
  notify("");
  for (const file of list ?? []) {
    reading = reading
      .then(() => readPicture(file))
      .then((url) => attachments.set([...attachments.urls, url]))
      .catch((error) => notify(messageOf(error)));
  }
}

function acceptPastesAndDrops() {
  document.addEventListener("paste", ({ clipboardData }) => {
    // Office programs copy a picture of the text beside the text itself.
    if (clipboardData?.files.length && !clipboardData.getData("text")) attach(clipboardData.files);
  });
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  });
  document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
  document.addEventListener("drop", (event) => {
    document.body.classList.remove("dropping");
    if (!event.dataTransfer?.files.length) return;
    event.preventDefault(); // Or the browser leaves the page to show the file.
    attach(event.dataTransfer.files);
  });
}

export function setUpComposer() {
  onChange(update);
  prompt.value ||= recall("sessionStorage", "draft");
  prompt.oninput = rememberDraft;
  prompt.onkeydown = (event) => {
    if (isSendKey(event)) submit(event);
  };
  byId("composer").onsubmit = submit;
  byId("stop").onclick = () => {
    state.chat.running?.abort();
    focusPrompt();
  };
  byId("attach").onclick = () => files.click();
  files.onchange = () => {
    attach(files.files);
    files.value = "";
  };
  acceptPastesAndDrops();
  addEventListener("beforeunload", (event) => {
    if (attachments.urls.length) event.preventDefault(); // Only a draft's text outlasts a reload.
  });
  focusPrompt();
}
