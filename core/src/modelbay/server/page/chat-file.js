/**
 * A chat as JSON, as it is stored, exported and imported. The terminal chat has the same format.
 */

/**
 * @typedef {object} Settings
 * @property {string} [system]
 * @property {number} [temperature]
 * @property {number} [max_tokens]
 * @property {string} [reasoning_effort]
 *
 * @typedef {object} Details How a reply was made.
 * @property {string} [model]
 * @property {number} [context] The model's context length.
 * @property {number} [left_out] How many of the chat's first messages did not fit in it.
 * @property {number} [tokens]
 * @property {number} [tokens_per_s]
 * @property {string} [ending] Why it is not complete; see message.js.
 *
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} text
 * @property {string[]} pictures Data URIs.
 * @property {string} thinking
 * @property {Details} details
 *
 * @typedef {{title: string, model: string, settings: Settings, messages: Message[]}} Content
 */

const FORMAT = "modelbay-chat";
const VERSION = 1;

/**
 * @param {Message["role"]} role
 * @param {string[]} pictures
 * @returns {Message}
 */
export function newMessage(role, text = "", pictures = []) {
  return { role, text, pictures, thinking: "", details: {} };
}

/**
 * In the form of OpenAI's API.
 * @param {Message} message
 */
export function toApiMessage({ role, text, pictures, thinking }) {
  if (role === "assistant")
    return { role, content: text, reasoning_content: thinking || undefined };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text }] };
}

/** @param {Content} chat */
export function toFile({ title, model, settings: { system, ...settings }, messages }) {
  const turns = messages.map((message) => ({
    ...toApiMessage(message),
    details: message.role === "assistant" ? { ...message.details } : undefined,
  }));
  const opening = system ? [{ role: "system", content: system }] : [];
  return {
    format: FORMAT,
    version: VERSION,
    title,
    model,
    settings,
    messages: [...opening, ...turns],
  };
}

/**
 * Throws an error whose message continues a sentence that begins with the file's name.
 * @param {unknown} json
 * @returns {Content}
 */
export function fromFile(json) {
  const file = fieldsOf(json);
  if (file.format !== FORMAT || !Array.isArray(file.messages)) {
    throw new Error("is not a chat that modelbay saved. Choose a file from Export or /save.");
  }
  if (file.version !== VERSION) throw new Error("is from a newer modelbay. Upgrade to open it.");
  const [first] = file.messages;
  const system = fieldsOf(first).role === "system" ? readContent(first.content).text : undefined;
  const messages = file.messages.slice(system === undefined ? 0 : 1).map(readMessage);
  if (messages.some(({ role }, i) => role === "assistant" && messages[i - 1]?.role !== "user")) {
    throw damaged("a reply follows no message");
  }
  const settings = readSettings({ ...fieldsOf(file.settings), system });
  return { title: asText(file.title) ?? "", model: asText(file.model) ?? "", settings, messages };
}

/**
 * The names of the settings that `fromFile` left out.
 * @param {unknown} json
 */
export function unusedSettings(json) {
  const given = fieldsOf(fieldsOf(json).settings);
  const used = fieldsOf(readSettings(given));
  return Object.keys(given).filter((name) => given[name] !== null && used[name] === undefined);
}

/**
 * @param {unknown} json
 * @returns {Settings}
 */
export function readSettings(json) {
  const given = fieldsOf(json);
  const [limit, effort] = [asNumber(given.max_tokens), asText(given.reasoning_effort)];
  return {
    system: asText(given.system),
    temperature: asNumber(given.temperature),
    max_tokens: limit && limit > 0 ? limit : undefined,
    reasoning_effort: ["none", "low", "medium", "high"].find((known) => known === effort),
  };
}

/**
 * @param {unknown} json
 * @returns {Message}
 */
function readMessage(json) {
  const { role, content, reasoning_content, details } = fieldsOf(json);
  if (role !== "user" && role !== "assistant") throw damaged("a message has an unknown role");
  const { model, context, left_out, tokens, tokens_per_s, ending } = fieldsOf(details);
  return {
    role,
    ...readContent(content),
    thinking: asText(reasoning_content) ?? "",
    details: {
      model: asText(model),
      context: asNumber(context),
      left_out: asNumber(left_out),
      tokens: asNumber(tokens),
      tokens_per_s: asNumber(tokens_per_s),
      ending: asText(ending),
    },
  };
}

/** @param {unknown} content */
function readContent(content) {
  const [texts, pictures] = /** @type {string[][]} */ ([[], []]);
  for (const part of Array.isArray(content) ? content : [{ text: content }]) {
    const [text, url] = [fieldsOf(part).text, fieldsOf(fieldsOf(part).image_url).url];
    if (typeof text === "string") texts.push(text);
    else if (typeof url === "string" && url.startsWith("data:image/")) pictures.push(url);
    else throw damaged("a message holds what is neither text nor a picture's data URI");
  }
  return { text: texts.join("\n"), pictures };
}

/** @param {string} fault */
function damaged(fault) {
  return new Error(`is damaged: ${fault}. Correct the file, and import it.`);
}

/**
 * @param {unknown} value
 * @returns {Record<string, unknown>}
 */
function fieldsOf(value) {
  return typeof value === "object" ? { ...value } : {};
}

/** @param {unknown} value */
function asText(value) {
  return typeof value === "string" ? value : undefined;
}

/** @param {unknown} value */
function asNumber(value) {
  return typeof value === "number" ? value : undefined;
}
