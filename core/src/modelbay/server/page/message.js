/** One message on screen. A view is updated in place, so focus, selection and folding stay. */

/** @import { Message } from "./chat-file.js" */
/** @import { Chat } from "./state.js" */

import { newMessage } from "./chat-file.js";
import { copyButton } from "./clipboard.js";
import { button, element, isSendKey, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { Attachments, picture } from "./pictures.js";
import { regenerate, sendEdited } from "./reply.js";
import { shortName, state } from "./state.js";

const ENDINGS = new Map([
  ["stopped", "You stopped this reply."],
  ["failed", "This reply broke off."],
  ["incomplete", "This reply had not finished when it was saved."],
  ["max_tokens", "Cut off at the longest reply. Raise that in Settings, then press Regenerate."],
  ["context", "Cut off: the context is full. Regenerate leaves out older messages to make room."],
  [
    "context_alone",
    "Cut off: this message and its reply fill the context. Shorten the message, or ask for less.",
  ],
]);

export class UserView {
  role = "user";
  node = element("article", "user");
  /** @type {Message | undefined} */
  #message;
  #edit = button("Edit", () => this.#startEditing());

  /** @param {number} index */
  constructor(index) {
    this.index = index;
  }

  /** @param {Chat} chat */
  update(chat) {
    this.#edit.disabled = Boolean(chat.running);
    if (this.#message === chat.messages[this.index]) return;
    this.#message = chat.messages[this.index];
    this.#show(this.#message);
  }

  /** @param {Message} message */
  #show({ text, pictures }) {
    this.node.replaceChildren(
      element("div", "attachments", ...pictures.map(picture)),
      element("div", "text", text),
      element(
        "div",
        "row",
        copyButton(() => text),
        this.#edit,
      ),
    );
  }

  #startEditing() {
    const message = state.chat.messages[this.index];
    const area = Object.assign(element("textarea"), {
      value: message.text,
      ariaLabel: "Edited message",
    });
    const attachments = new Attachments(element("div", "attachments"));
    attachments.set(message.pictures);
    const cancel = () => {
      this.#show(message);
      this.#edit.focus();
    };
    const submit = () => {
      if (!area.value.trim() && !attachments.urls.length) return;
      sendEdited(state.chat, this.index, newMessage("user", area.value, attachments.urls));
    };
    const actions = element(
      "div",
      "row",
      button("Cancel", cancel, ""),
      button("Send", submit, "primary"),
    );
    const form = element("form", "", attachments.node, area, actions);
    form.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) cancel();
      if (event.target !== area || !isSendKey(event)) return;
      event.preventDefault();
      submit();
    };
    this.node.replaceChildren(form);
    area.focus();
  }
}

export class ReplyView {
  role = "assistant";
  #answer = new MarkdownView("text");
  #thoughts = new MarkdownView();
  #summary = element("summary");
  #thinking = element("details", "thinking", this.#summary, this.#thoughts.node);
  #ending = element("p", "note ending");
  #copy = copyButton(() => this.#answer.text);
  #regenerate = button("Regenerate", () => regenerate(state.chat));
  #facts = element("span", "note facts");
  node = element(
    "article",
    "assistant",
    this.#thinking,
    this.#answer.node,
    this.#ending,
    element("div", "row", this.#copy, this.#regenerate, this.#facts),
  );

  /** @param {number} index */
  constructor(index) {
    this.index = index;
    this.#thinking.ontoggle = () => this.update(state.chat);
  }

  /** @param {Chat} chat */
  update(chat) {
    const message = chat.messages[this.index];
    if (!message || !this.node.isConnected) return;
    const { text, thinking, details } = message;
    const isLast = this.index === chat.messages.length - 1;
    const running = isLast && Boolean(chat.running);
    this.node.ariaBusy = String(running);
    this.#thinking.hidden = !thinking;
    setText(this.#summary, running && !text ? "Thinking…" : "Thinking");
    if (this.#thinking.open) this.#thoughts.show(thinking); // It can be long, and is seldom read.
    this.#answer.show(text);
    const ending = ENDINGS.get(details.ending ?? "") ?? "";
    // The advice after the first sentence is only of use while Regenerate is offered.
    setText(this.#ending, running ? "" : isLast ? ending : ending.replace(/\. .*/, "."));
    this.#copy.hidden = running || !text;
    this.#regenerate.hidden = running || !isLast;
    const { model, tokens = 0, tokens_per_s = 0 } = details;
    const speed = tokens > 1 && `${tokens} tokens, ${tokens_per_s.toFixed(1)} tokens/s`;
    setText(this.#facts, [shortName(model ?? ""), speed].filter(Boolean).join(" · "));
  }
}
