/** The open chat: its messages, or the first screen, and scrolling along with a reply. */

import { byId, setText } from "./dom.js";
import { ReplyView, UserView } from "./message.js";
import { regenerate } from "./reply.js";
import { modelOf, onChange, shortName, state } from "./state.js";

const scroller = byId("scroller");
/** @type {(UserView | ReplyView)[]} */
const views = [];
let shown = state.chat;
let following = true;

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
}

function updateMessages() {
  const { chat } = state;
  const isAnother = chat !== shown && chat.id !== shown.id;
  const stale = isAnother ? 0 : views.findIndex(({ role }, i) => role !== chat.messages[i]?.role);
  if (stale >= 0) for (const view of views.splice(stale)) view.node.remove();
  shown = chat;
  const leftOut = chat.messages.findLast(({ role }) => role === "assistant")?.details.left_out;
  for (const [index, { role }] of chat.messages.entries()) {
    if (!views[index]) {
      views[index] = role === "user" ? new UserView(index) : new ReplyView(index);
      byId("log").append(views[index].node);
    }
    views[index].update(chat);
    views[index].node.classList.toggle("first-in-context", index > 0 && index === leftOut);
  }
  if (isAnother) scrollToEnd();
}

function update() {
  const [{ chat }, model] = [state, modelOf(state.chat)];
  updateMessages();
  const unanswered = !chat.running && chat.messages.at(-1)?.role === "user";
  setText(byId("failure-text"), chat.failure || "This message has no reply.");
  byId("failure").hidden = !chat.failure && !unanswered;
  byId("failure").classList.toggle("bad", Boolean(chat.failure));

  byId("welcome").hidden = chat.messages.length > 0 || !model || state.needsKey;
  setText(byId("welcome-model"), shortName(model?.id ?? ""));
  byId("welcome-pictures").hidden = !model?.takes_pictures;
  const title = chat.title ? `${chat.title} · modelbay` : "modelbay";
  if (document.title !== title) document.title = title;
}

/** The view stays at the end as the chat grows, unless the reader has scrolled up. */
function followTheEnd() {
  let before = 0;
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 4) following = true;
    else if (scrollTop < before) following = false;
    before = scrollTop;
  };
  // What the reader unfolds must not scroll away.
  byId("log").onclick = ({ target }) => {
    if (target instanceof Element && target.closest("summary")) following = false;
  };
  const observer = new ResizeObserver(() => {
    if (following && !document.activeElement?.closest("#log form")) scrollToEnd();
  });
  observer.observe(byId("conversation"));
  observer.observe(scroller);
}

export function setUpLog() {
  onChange(update);
  byId("retry").onclick = () => regenerate(state.chat);
  followTheEnd();
}
