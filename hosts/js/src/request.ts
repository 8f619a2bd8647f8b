/** OpenAI's chat request, as far as a host answers it. Any other field is refused by name. */
import type { Sampling, Settings } from "./bundle";
import { ModelbayError } from "./errors";

export interface Message {
  role: string;
  content: string | { type: "text"; text: string }[] | null;
  reasoning_content?: string | null;
  name?: string;
}

export interface ChatRequest extends Partial<Sampling> {
  messages: Message[];
  model?: string;
  stream?: boolean;
  stream_options?: { include_usage?: boolean };
  max_tokens?: number;
  max_completion_tokens?: number;
  frequency_penalty?: number;
  presence_penalty?: number;
  logit_bias?: Record<string, number>;
  seed?: number;
  stop?: string | string[];
  chat_template_kwargs?: Record<string, unknown>;
  ignore_eos?: boolean;
  return_token_ids?: boolean;
}

export type Turn = Record<string, string>;

/** A validated request, with the bundle's defaults filled in. */
export interface CheckedRequest {
  messages: Turn[];
  variables: Record<string, unknown>;
  sampling: Sampling & {
    frequency_penalty: number;
    presence_penalty: number;
    bias: Map<number, number>;
    seed: number;
  };
  maxTokens: number;
  stopStrings: string[];
  stopTokens: number[];
  stream: boolean;
  withUsage: boolean;
  withIds: boolean;
}

const IGNORED = ["model", "user", "metadata", "store", "parallel_tool_calls"];
/** Unsupported fields, each with the one value that is accepted because it changes nothing. */
const NEUTRAL = {
  n: 1,
  logprobs: false,
  tools: [],
  tool_choice: "none",
  response_format: { type: "text" },
};

export function refusal(message: string): ModelbayError {
  return new ModelbayError("request", message);
}

/** Reads and validates an object's fields. A null counts as absent. */
class Fields {
  private readonly values: Map<string, unknown>;

  constructor(
    given: unknown,
    private readonly where: string,
  ) {
    if (typeof given !== "object" || given === null || Array.isArray(given)) {
      throw refusal(`${where || "The request"} must be an object.`);
    }
    this.values = new Map(Object.entries(given).filter(([, value]) => value != null));
  }

  get unread(): string[] {
    return [...this.values.keys()];
  }

  take(name: string): unknown {
    const value = this.values.get(name);
    this.values.delete(name);
    return value;
  }

  section(name: string): Fields {
    return new Fields(this.take(name) ?? {}, name);
  }

  flag(name: string): boolean {
    const value = this.take(name) ?? false;
    if (typeof value !== "boolean") throw this.error(name, "true or false");
    return value;
  }

  number(name: string, least: number, most: number): number | undefined {
    const value = this.take(name);
    if (value === undefined || (typeof value === "number" && value >= least && value <= most)) {
      return value;
    }
    throw this.error(name, `a number from ${least} to ${most}`);
  }

  integer(name: string, least: number): number | undefined {
    const value = this.take(name);
    if (value === undefined) return value;
    if (typeof value === "number" && Number.isInteger(value) && value >= least) return value;
    throw this.error(
      name,
      least > -Infinity ? `a whole number from ${least} on` : "a whole number",
    );
  }

  text(name: string, value = this.take(name)): string {
    if (typeof value !== "string") throw this.error(name, "a string");
    if (!value.isWellFormed()) throw this.error(name, "valid Unicode, without half a character");
    return value;
  }

  error(name: string, expected: string): ModelbayError {
    return refusal(`${this.where && `${this.where}.`}${name} must be ${expected}.`);
  }
}

export function checkRequest(given: unknown, settings: Settings): CheckedRequest {
  const fields = new Fields(given, "");
  const messages = fields.take("messages");
  if (!Array.isArray(messages) || !messages.length) {
    throw fields.error("messages", 'a list such as [{"role": "user", "content": "Hi"}]');
  }
  const stops = [fields.take("stop") ?? []].flat().map((stop) => fields.text("stop", stop));
  const limits = ["max_completion_tokens", "max_tokens"].map((name) => fields.integer(name, -1));
  const limit = limits[0] ?? limits[1] ?? settings.sampling.max_tokens ?? -1;
  const variables = fields.take("chat_template_kwargs") ?? {};
  if (typeof variables !== "object" || Array.isArray(variables)) {
    throw fields.error("chat_template_kwargs", "an object");
  }
  const checked: CheckedRequest = {
    messages: messages.map((message, index) => readMessage(message, `messages[${index}]`)),
    variables: { ...variables },
    sampling: readSampling(fields, settings),
    maxTokens: limit < 0 ? Infinity : limit,
    stopStrings: [...stops, ...settings.chat.stop_strings].filter(Boolean),
    stopTokens: fields.flag("ignore_eos") ? [] : settings.chat.stop_tokens,
    stream: fields.flag("stream"),
    withUsage: fields.section("stream_options").flag("include_usage"),
    withIds: fields.flag("return_token_ids"),
  };
  for (const name of fields.unread.filter((each) => !IGNORED.includes(each))) {
    const neutral = JSON.stringify(NEUTRAL[name as keyof typeof NEUTRAL]);
    if (JSON.stringify(fields.take(name)) !== neutral) throw unsupported(name.slice(0, 80));
  }
  return checked;
}

function unsupported(what: string): ModelbayError {
  return refusal(`This host does not support ${what}. Leave it out, or use \`modelbay serve\`.`);
}

function readMessage(given: unknown, where: string): Turn {
  const fields = new Fields(given, where);
  const role = fields.text("role");
  if (role === "tool" || [fields.take("tool_calls") ?? []].flat().length) {
    throw unsupported(`tools, which ${where} uses`);
  }
  const content = fields.take("content") ?? (role === "assistant" ? "" : null);
  const texts = Array.isArray(content)
    ? content.map((each, index) => {
        const part = new Fields(each, `${where}.content[${index}]`);
        if (part.take("type") !== "text") throw unsupported(`content other than text, in ${where}`);
        return part.text("text");
      })
    : [fields.text("content", content)];
  const others = fields.unread.filter((name) => name === "name" || name === "reasoning_content");
  return {
    role: role === "developer" ? "system" : role,
    content: texts.join("\n"),
    ...Object.fromEntries(others.map((name) => [name, fields.text(name)])),
  };
}

/** The checkpoint's settings fill in as they do in the Python engine. */
function readSampling(fields: Fields, settings: Settings): CheckedRequest["sampling"] {
  const temperature = fields.number("temperature", 0, 100);
  let base: Sampling = settings.sampling;
  if (temperature !== undefined && !settings.sampling.states_top_k) base = { ...base, top_k: 0 };
  if (temperature === 0)
    base = { temperature, top_p: 1, top_k: 0, min_p: 0, repetition_penalty: 1 };
  const cuts = {
    top_p: fields.number("top_p", 0, 1) ?? base.top_p,
    top_k: Math.max(fields.integer("top_k", -1) ?? base.top_k, 0),
    min_p: fields.number("min_p", 0, 1) ?? base.min_p,
  };
  const asksToSample = cuts.top_p < 1 || cuts.top_k > 0 || cuts.min_p > 0;
  const given = fields.section("logit_bias");
  const bias = new Map<number, number>();
  for (const key of given.unread) {
    if (!/^\d+$/.test(key) || Number(key) >= settings.vocab_size) {
      throw fields.error("logit_bias", `keyed by ids from 0 to ${settings.vocab_size - 1}`);
    }
    bias.set(Number(key), given.number(key, -100, 100) ?? 0);
  }
  for (const token of settings.sampling.suppressed) bias.set(token, -1e30);
  return {
    ...cuts,
    temperature: temperature ?? (base.temperature || Number(asksToSample)),
    repetition_penalty: fields.number("repetition_penalty", 0.01, 100) ?? base.repetition_penalty,
    frequency_penalty: fields.number("frequency_penalty", -2, 2) ?? 0,
    presence_penalty: fields.number("presence_penalty", -2, 2) ?? 0,
    bias,
    seed: fields.integer("seed", -Infinity) ?? Math.floor(Math.random() * 2 ** 32),
  };
}
