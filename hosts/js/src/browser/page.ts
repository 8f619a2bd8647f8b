/** The chat page that comes with a bundle. */
import { messageOf } from "../errors";
import { type ChatRequest, Engine } from "./modelbay";

const element = <T extends HTMLElement>(id: string) => document.getElementById(id) as T;
const [log, status] = ["log", "status"].map(element);
const [send, stop, clear] = ["send", "stop", "clear"].map(element<HTMLButtonElement>);
const [form, prompt] = [element<HTMLFormElement>("form"), element<HTMLTextAreaElement>("prompt")];
const progress = element<HTMLProgressElement>("progress");
const messages: ChatRequest["messages"] = [];

function add(parent: HTMLElement, tag: string, className = "", textContent = ""): HTMLElement {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

function setBusy(busy: boolean): void {
  [send.disabled, clear.disabled, stop.disabled] = [busy, busy, !busy];
}

async function reply(engine: Engine, content: string): Promise<void> {
  const [turn, stopper] = [add(log, "section"), new AbortController()];
  add(turn, "article", "user", content);
  const thinking = Object.assign(add(turn, "details"), { hidden: true });
  add(thinking, "summary", "", "Thinking");
  const answer = add(turn, "article", "assistant");
  stop.onclick = () => stopper.abort();
  [prompt.value, status.textContent] = ["", ""];
  setBusy(true);
  try {
    const asked = { role: "user", content };
    const request = { messages: [...messages, asked], stream: true as const };
    for await (const { choices } of await engine.chat.completions.create(request, stopper)) {
      const { delta, finish_reason } = choices[0];
      thinking.hidden &&= !delta.reasoning_content;
      thinking.append(delta.reasoning_content ?? "");
      answer.append(delta.content ?? "");
      if (finish_reason === "length") status.textContent = "The reply has reached its limit.";
      status.scrollIntoView({ block: "nearest" });
    }
    messages.push(asked, { role: "assistant", content: answer.textContent });
  } catch (error) {
    turn.remove();
    prompt.value = [content, prompt.value].filter(Boolean).join("\n\n");
    status.textContent = messageOf(error);
  }
  setBusy(false);
}

form.onsubmit = (event) => event.preventDefault();
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send.click();
};
document.onkeydown = ({ key }) => {
  if (key === "Escape") stop.click();
};
clear.onclick = () => {
  messages.length = 0;
  log.replaceChildren();
  status.textContent = "";
};

try {
  const engine = await Engine.load(".", {
    onProgress({ loaded, total }) {
      Object.assign(progress, { max: total, value: loaded });
      const [done, all] = [loaded, total].map((bytes) => Math.round(bytes / 1e6));
      status.textContent = `Loading the model: ${done} of ${all} MB`;
    },
  });
  send.onclick = () => prompt.value.trim() && reply(engine, prompt.value);
  status.textContent = "Ready. The model runs in this tab, and nothing that you write leaves it.";
  setBusy(false);
} catch (error) {
  status.textContent = messageOf(error);
}
progress.hidden = true;
