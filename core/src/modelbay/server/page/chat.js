// Whatever a model, a plugin or the user wrote reaches the page as text nodes, never as markup.

const $ = (id) => document.getElementById(id);

let models = [];
let history = [];
let pictures = []; // Data URIs that go with the next message.
let running = null; // The AbortController of the reply in progress.

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function image(url) {
  return Object.assign(new Image(), { src: url, alt: "An attached picture" });
}

function complain(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}

// The server

async function request(path, options = {}) {
  const headers = { "content-type": "application/json" };
  if (sessionStorage.apiKey) headers.authorization = `Bearer ${sessionStorage.apiKey}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("login").hidden = false;
    $("composer").hidden = true;
    throw new Error(sessionStorage.apiKey ? "That API key is wrong." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { code: body?.error?.code });
}

function explain(error) {
  return error instanceof TypeError ? `The server cannot be reached (${error.message}).` : error.message;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection ended before the reply was complete.");
}

// Models and plugins

async function loadModels() {
  try {
    models = (await (await request("v1/models")).json()).data.filter((m) => m.purpose === "generation");
  } catch (error) {
    if (error.code === "model_unavailable") setTimeout(loadModels, 1000);
    return complain(explain(error));
  }
  $("model").replaceChildren(...models.map((model) => new Option(model.id, model.id)));
  $("login").hidden = true;
  $("composer").hidden = false;
  chooseModel();
  $("prompt").focus();
}

function chooseModel() {
  const model = models[$("model").selectedIndex];
  if (!model) return complain("The server has no model. On its machine, run: modelbay pull MODEL");
  // What a model can do is unknown until it is loaded.
  $("attach").hidden = model.takes_pictures === false;
  const cannotChat = model.has_chat_template === false;
  complain(cannotChat ? "This model has no chat template. See --conv-template." : "");
}

async function loadPlugins() {
  $("plugins").replaceChildren(element("li", "note", "Trying each plugin…"));
  try {
    const { plugins } = await (await request("plugins")).json();
    $("plugins").replaceChildren(...plugins.map(describePlugin));
  } catch (error) {
    $("plugins").replaceChildren(element("li", "bad", explain(error)));
  }
}

function describePlugin({ name, version, status, model_types, error }) {
  const verdict = element("strong", status === "ok" ? "" : "bad", status);
  const detail = element("div", "note", error ?? model_types.join(", "));
  return element("li", "", `${name} ${version}: `, verdict, detail);
}

// Pictures

function attach(files) {
  if ($("attach").hidden) return complain("This model takes no pictures.");
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => setPictures([...pictures, reader.result]);
    reader.onerror = () => complain(`${file.name} cannot be read.`);
    reader.readAsDataURL(file);
  }
}

function setPictures(urls) {
  pictures = urls;
  const buttons = urls.map((url, index) => {
    const button = element("button", "", image(url));
    button.title = "Remove this picture";
    button.onclick = () => setPictures(urls.toSpliced(index, 1));
    return button;
  });
  $("attached").replaceChildren(...buttons);
}

// The conversation

function setRunning(controller) {
  running = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

function requestBody(question) {
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const number = (id) => ($(id).value === "" ? undefined : Number($(id).value));
  return JSON.stringify({
    model: $("model").value,
    messages: [...system, ...history, question],
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  });
}

function speed(tokens, perSecond) {
  return tokens > 1 ? `${tokens} tokens, ${perSecond.toFixed(1)} tokens/s` : "";
}

// Fills `text` and `note` as the reply arrives.
async function streamReply(body, signal, text, note) {
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const began = performance.now();
  let count = 0;
  let ending = "";
  for await (const { choices, usage } of chunksOf(response)) {
    const log = $("log");
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    if (usage) {
      note.textContent = speed(usage.completion_tokens, usage.extra.decode_tokens_per_s);
    } else {
      text.append(choices[0].delta.content ?? "");
      // Chunks stand in for tokens until the server's own count comes.
      count += 1;
      note.textContent = speed(count, ((count - 1) * 1000) / (performance.now() - began + 1));
      if (choices[0].finish_reason === "length") ending = "cut off at the length limit";
    }
    if (following) log.scrollTop = log.scrollHeight;
  }
  return ending;
}

async function send() {
  const [prompt, urls, chat] = [$("prompt").value, pictures, history];
  if (running || !(prompt.trim() || urls.length)) return;
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: [...parts, { type: "text", text: prompt }] };
  const [text, note] = [element("div", "text"), element("div", "note")];
  const shown = [
    element("article", "user", ...urls.map(image), element("div", "text", prompt)),
    element("article", "assistant", text, note),
  ];
  $("log").append(...shown);
  $("log").scrollTop = $("log").scrollHeight;
  $("prompt").value = "";
  setPictures([]);
  complain("");
  setRunning(new AbortController());

  let ending;
  let complete = false;
  try {
    ending = await streamReply(requestBody(question), running.signal, text, note);
    complete = true;
  } catch (error) {
    ending = running.signal.aborted ? "stopped" : "failed";
    if (!running.signal.aborted) complain(explain(error));
  }
  setRunning(null);
  if (chat !== history) return; // A new chat was begun meanwhile.
  if (complete || text.textContent) {
    history.push(question, { role: "assistant", content: text.textContent });
    note.textContent = [note.textContent, ending].filter(Boolean).join(" · ");
  } else {
    // Nothing came, so the message goes back to where it can be changed and sent again.
    for (const node of shown) node.remove();
    $("prompt").value ||= prompt;
    setPictures([...urls, ...pictures]);
  }
  $("prompt").focus();
}

function reset() {
  running?.abort();
  history = [];
  $("log").replaceChildren();
  complain("");
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("prompt").onpaste = ({ clipboardData }) => {
  if (clipboardData.files.length && !clipboardData.getData("text")) attach(clipboardData.files);
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.apiKey = $("key").value.trim();
  loadModels();
};
$("files").onchange = () => {
  attach($("files").files);
  $("files").value = "";
};
$("attach").onclick = () => $("files").click();
$("stop").onclick = () => running?.abort();
$("reset").onclick = reset;
$("model").onchange = chooseModel;
$("status").ontoggle = () => $("status").open && loadPlugins();

loadModels();
