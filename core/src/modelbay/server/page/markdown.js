/** Markdown on the page. The server renders and sanitizes it; until then it is shown as text. */

import { request } from "./api.js";
import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";

// The limits of the server's route.
const MAX_TEXTS = 16;
const MAX_CHARACTERS = 200_000;
const LEAST_PAUSE_MS = 150;

/** @type {Set<MarkdownView>} */
const waiting = new Set();
/** @type {Set<MarkdownView>} */
const failed = new Set();
let rendering = false;

export class MarkdownView {
  text = "";
  /** The start of `text` that is shown rendered. */
  #rendered = "";
  /** @type {string[]} The HTML of each block on screen. */
  #blocks = [];
  /** The rest of `text`, which keeps a reply flowing between two renderings. */
  #tail = element("span", "unrendered");
  #tooCostly = false;

  constructor(className = "") {
    this.node = element("div", `markdown ${className}`);
  }

  /** @param {string} text */
  show(text) {
    if (text === this.text) return;
    if (!text.startsWith(this.text)) {
      this.#clear();
      this.#tooCostly = false;
    }
    this.text = text;
    this.#showTail();
    if (text.length > MAX_CHARACTERS) this.accept(text, null);
    else if (text && !this.#tooCostly) enqueue(this);
  }

  /**
   * @param {string} text
   * @param {string | null} html The server's rendering of `text`.
   */
  accept(text, html) {
    if (!this.text.startsWith(text)) return;
    this.#tail.remove();
    this.#tooCostly = html === null;
    if (html === null) this.#clear();
    else this.#replaceBlocks(text, html);
    this.#showTail();
  }

  #clear() {
    this.#rendered = "";
    this.#blocks = [];
    this.node.replaceChildren();
  }

  /**
   * Unchanged blocks stay, and with them a selection.
   * @param {string} text
   * @param {string} html
   */
  #replaceBlocks(text, html) {
    const template = element("template");
    template.innerHTML = html;
    const fresh = [...template.content.children];
    const blocks = fresh.map((block) => block.outerHTML);
    const differs = blocks.findIndex((block, i) => block !== this.#blocks[i]);
    const kept = differs < 0 ? blocks.length : differs;
    for (const old of [...this.node.children].slice(kept)) old.remove();
    this.node.append(...fresh.slice(kept));
    for (const code of this.node.querySelectorAll(":not(.code) > pre > code")) addCodeBar(code);
    this.#rendered = text;
    this.#blocks = blocks;
  }

  #showTail() {
    this.#tail.remove();
    this.#tail.textContent = this.text.slice(this.#rendered.length);
    if (!this.#tail.textContent) return;
    let end = /** @type {Element} */ (this.node);
    while (
      end.lastElementChild?.matches(
        "p, ul, ol, li, blockquote, h1, h2, h3, h4, .code, pre, pre > code",
      )
    ) {
      end = end.lastElementChild;
    }
    end.append(this.#tail);
  }
}

/** @param {Element} code */
function addCodeBar(code) {
  const pre = /** @type {HTMLElement} */ (code.parentElement);
  // The newline at the end would make a shell run a pasted command at once.
  if (code.lastChild instanceof Text) code.lastChild.data = code.lastChild.data.replace(/\n$/, "");
  const language = element("span", "note", code.className.replace("language-", ""));
  const copy = copyButton(() => code.textContent.replace(/\n$/, ""));
  const frame = element("div", "code", element("div", "row", language, copy));
  pre.replaceWith(frame);
  frame.append(pre);
}

/** @param {MarkdownView} view */
function enqueue(view) {
  waiting.add(view);
  if (rendering) return;
  rendering = true;
  queueMicrotask(renderWaiting); // By then, all the replies of a chat that opens are waiting.
}

/** One request at a time, the newest replies first. */
async function renderWaiting() {
  while (waiting.size) {
    for (const view of waiting) if (!view.node.isConnected) waiting.delete(view);
    const views = [...waiting].slice(-MAX_TEXTS);
    if (!views.length) break;
    for (const view of views) waiting.delete(view);
    const [texts, began] = [views.map(({ text }) => text), performance.now()];
    try {
      const { html } = await (await request("markdown", { texts })).json();
      for (const [i, view] of views.entries()) view.accept(texts[i], html[i]);
    } catch {
      for (const view of views) failed.add(view);
    }
    // The model may share the server's cores, so what is slow to render is sent less often.
    const pause = Math.min(Math.max(LEAST_PAUSE_MS, 10 * (performance.now() - began)), 1000);
    if (views.length < MAX_TEXTS) await new Promise((resolve) => setTimeout(resolve, pause));
  }
  rendering = false;
}

/** For when the server answers again, or the API key has been given. */
export function renderAgain() {
  for (const view of failed) enqueue(view);
  failed.clear();
}
