/** Small helpers for the DOM. Text goes in as text nodes; only markdown.js inserts HTML. */

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [type]
 * @returns {T}
 */
export function byId(id, type) {
  const node = document.getElementById(id);
  if (!(node instanceof (type ?? HTMLElement))) throw new Error(`The page lacks #${id}.`);
  return /** @type {T} */ (node);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
export function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/**
 * @param {string} label
 * @param {() => unknown} action
 */
export function button(label, action, className = "quiet") {
  const node = element("button", className, label);
  node.type = "button";
  node.onclick = action;
  return node;
}

/**
 * Leaves equal text alone, so that a selection in it stays and a screen reader does not repeat it.
 * @param {HTMLElement} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Enter sends and Shift+Enter adds a line. A touch keyboard has no Shift+Enter, so its Enter does.
 * @param {KeyboardEvent} event
 */
export function isSendKey(event) {
  // In Safari, only the key code 229 tells that an Enter confirms an input method's text.
  const composing = event.isComposing || event.keyCode === 229;
  return event.key === "Enter" && !event.shiftKey && !composing && !isTouchScreen();
}

/** For after a click on a button that goes away. On a touch screen it would open the keyboard. */
export function focusPrompt() {
  if (!isTouchScreen()) byId("prompt").focus();
}

function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * Shows a sentence above the message box, until it is dismissed. An empty one clears it.
 * @param {string} text
 */
export function notify(text) {
  setText(byId("notice-text"), text);
  byId("notice").hidden = !text;
}
