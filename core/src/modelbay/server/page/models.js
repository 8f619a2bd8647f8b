/** The server's models: keeping their list current, choosing one, and asking for the API key. */

/** @import { Model } from "./api.js" */

import { request, ServerError, useKey } from "./api.js";
import { save } from "./chats.js";
import { byId, messageOf, setText } from "./dom.js";
import { renderAgain } from "./markdown.js";
import { changed, modelOf, onChange, rememberChoices, shortName, state } from "./state.js";

const WATCH_MS = 3000;
const select = byId("model", HTMLSelectElement);
const key = byId("key", HTMLInputElement);
// Requests for the list may overlap, and an older answer must not replace a newer one.
let [asked, answered] = [0, 0];

/**
 * A failure is shown, not thrown.
 * @param {AbortSignal} [signal]
 */
export async function refreshModels(signal = AbortSignal.timeout(30_000)) {
  const number = ++asked;
  try {
    /** @type {{data: Model[]}} */
    const { data } = await (await request("v1/models", undefined, signal)).json();
    if (number < answered) return;
    state.models = data.filter((model) => model.purpose === "generation");
    state.needsKey = false;
    state.serverProblem = state.models.length
      ? ""
      : "The server has no model to chat with. On its machine, run: modelbay pull MODEL";
    renderAgain();
  } catch (error) {
    if (number < answered || signal.reason?.name === "AbortError") return;
    state.needsKey = error instanceof ServerError && error.code === "invalid_api_key";
    state.serverProblem = messageOf(error);
  }
  answered = number;
  changed();
}

/** `/health` names the loaded models too. Unlike the list, it needs no key and is not logged. */
async function watchServer(before = "") {
  let now = before;
  if (!document.hidden) {
    now = await fetch("health", { signal: AbortSignal.timeout(10_000) })
      .then((response) => response.text())
      .catch(() => "unreachable");
    const waiting = state.serverProblem && !state.needsKey;
    if (now !== before || waiting) await refreshModels();
  }
  setTimeout(watchServer, WATCH_MS, now);
}

function problem() {
  const [{ chat }, model] = [state, modelOf(state.chat)];
  if (state.serverProblem || !model) return state.serverProblem;
  if (model.has_chat_template === false) {
    return "This model has no chat template. Choose another, or give the server --conv-template.";
  }
  const replaced = chat.messages.length && chat.model && chat.model !== model.id;
  return replaced ? `The server does not offer ${chat.model}, so ${model.id} answers next.` : "";
}

function update() {
  const ids = state.models.map(({ id }) => id);
  if (ids.join("\n") !== Array.from(select.options, ({ value }) => value).join("\n")) {
    select.replaceChildren(...ids.map((id) => new Option(shortName(id), id)));
  }
  const chosen = modelOf(state.chat)?.id ?? "";
  if (select.value !== chosen) select.value = chosen;
  select.hidden = !chosen;
  setText(byId("problem"), problem());
  byId("problem").hidden = !problem();
  byId("login").hidden = !state.needsKey;
  byId("composer").hidden = state.needsKey;
}

/** @param {SubmitEvent} event */
async function logIn(event) {
  event.preventDefault();
  try {
    useKey(key.value.trim());
    await refreshModels();
  } catch (error) {
    state.serverProblem = messageOf(error);
    changed();
  }
  if (state.needsKey) return key.select();
  key.value = "";
  byId("prompt").focus();
}

export async function setUpModels() {
  onChange(update);
  byId("login").onsubmit = logIn;
  select.onchange = () => {
    state.chat.model = select.value;
    rememberChoices(state.chat);
    save(state.chat);
  };
  // A model that was pulled meanwhile is offered, but not loaded, so `/health` does not show it.
  addEventListener("focus", () => state.needsKey || refreshModels());
  await watchServer();
  if (document.hidden) await refreshModels();
  if (state.needsKey) key.focus();
}
