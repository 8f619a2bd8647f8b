/**
 * The panel of settings. The chat holds only valid values; a wrong one stays here, with a message.
 */

import { save } from "./chats.js";
import { byId, setText } from "./dom.js";
import { modelOf, onChange, rememberChoices, state } from "./state.js";

const system = byId("system", HTMLTextAreaElement);
const effort = byId("effort", HTMLSelectElement);
// These are text inputs: in most locales a number input drops a comma, and so reads 0,7 as 7.
const NUMBERS = /** @type {const} */ ([
  {
    name: "temperature",
    input: byId("temperature", HTMLInputElement),
    pattern: /^(\d+[.,]?\d*|[.,]\d+)$/,
    most: 100,
    advice: "Give a number from 0 to 100, such as 0.7, or leave it empty.",
  },
  {
    name: "max_tokens",
    input: byId("max-tokens", HTMLInputElement),
    pattern: /^0*[1-9]\d*$/,
    most: 1e9,
    advice: "Give a whole number in digits alone, such as 1000, or leave it empty.",
  },
]);
/** @type {import("./state.js").Chat | undefined} */
let shown;

/**
 * @param {HTMLInputElement} input
 * @param {string} problem
 */
function mark(input, problem) {
  input.ariaInvalid = String(Boolean(problem));
  setText(byId(`${input.id}-problem`), problem);
}

function read() {
  const { chat } = state;
  chat.settings.system = system.value || undefined;
  chat.settings.reasoning_effort = effort.value || undefined;
  for (const { name, input, pattern, most, advice } of NUMBERS) {
    const text = input.value.normalize("NFKC").trim(); // Digits may be full-width.
    const value = text ? Number(text.replace(",", ".")) : undefined;
    const valid = value === undefined || (pattern.test(text) && value <= most);
    if (valid) chat.settings[name] = value;
    mark(input, valid ? "" : advice);
  }
  rememberChoices(chat);
  save(chat);
}

/** Whether all are valid. If not, the panel opens at the one that is wrong. */
export function checkSettings() {
  const wrong = NUMBERS.find(({ input }) => input.ariaInvalid === "true");
  if (!wrong) return true;
  byId("settings").togglePopover(true);
  wrong.input.focus();
  return false;
}

function update() {
  const { chat } = state;
  byId("thinking-setting").hidden = modelOf(chat)?.thinks === false;
  if (chat === shown) return;
  shown = chat;
  system.value = chat.settings.system ?? "";
  effort.value = chat.settings.reasoning_effort ?? "";
  for (const { name, input } of NUMBERS) {
    input.value = String(chat.settings[name] ?? "");
    mark(input, "");
  }
}

export function setUpSettings() {
  onChange(update);
  byId("settings").oninput = read;
}
