/** Messages to token ids. What a message says stays text, even the name of a control token. */
import { Template } from "@huggingface/jinja";
import { Tokenizer } from "@huggingface/tokenizers";
import type { Settings } from "./bundle";
import { messageOf } from "./errors";
import { refusal, type Turn } from "./request";

export interface TokenizerFile {
  added_tokens: { id: number; content: string }[];
  model: { type: string; vocab: Record<string, number> };
}

/** Digits survive a template's `tojson`, `upper` and `trim`. Random, so that no text has them. */
const secret = () => Array.from({ length: 20 }, () => Math.floor(Math.random() * 10)).join("");
/** An upper estimate, to refuse a huge prompt before tokenizing it. */
const CHARACTERS_PER_TOKEN = 64;
/** Templates look for these in earlier replies, and may write other control tokens then. */
const THINKING = /<\/?(?:seed:)?think>/g;

export class Prompter {
  private readonly template: Template;
  private readonly tokenizer: Tokenizer;
  private readonly controlIds: Set<number>;
  private readonly controlNames: RegExp;
  /** Goes inside each control token's name in a message, so that no search finds the name. */
  private readonly mark = secret();
  /** The tokenizer knows a control token only by an alias, which no message can hold. */
  private readonly key = secret();

  constructor(
    template: string,
    file: TokenizerFile,
    private readonly settings: Settings,
  ) {
    const { controls } = settings.chat;
    const names = Object.keys(controls).sort((a, b) => b.length - a.length);
    const escaped = names.map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
    this.controlNames = new RegExp(escaped.join("|") || "(?!)", "g");
    this.controlIds = new Set(Object.values(controls));
    for (const token of file.added_tokens) {
      if (this.controlIds.has(token.id)) token.content = this.alias(token.id);
    }
    this.template = new Template(template);
    this.tokenizer = new Tokenizer(file, {});
    if (file.model.type === "WordLevel") takeLongestMatches(this.tokenizer, file.model.vocab);
  }

  /** The prompt's token ids, and the rendered text. */
  encode(messages: Turn[], variables: Record<string, unknown>): { ids: number[]; text: string } {
    const { chat, context } = this.settings;
    if (JSON.stringify([messages, variables]).length > CHARACTERS_PER_TOKEN * context + 4096) {
      throw tooLong(`over ${context}`, context);
    }
    const marked = (text: string): string => {
      const once = text.replace(this.controlNames, (name) => name[0] + this.mark + name.slice(1));
      return once === text ? text : marked(once); // Names may overlap.
    };
    const text = this.render(...eachText([messages, variables] as const, marked));
    const written = text.match(this.controlNames) ?? [];
    const aliased = text.replace(this.controlNames, (name) => this.alias(chat.controls[name]));
    const { ids } = this.tokenizer.encode(aliased.replaceAll(this.mark, ""), {
      add_special_tokens: false,
    });
    const made = ids.filter((id) => this.controlIds.has(id)).length;
    if (Math.max(made, written.length) > this.countTemplateControls(messages, variables)) {
      throw refusal("A message's text would become a control token. Change that text.");
    }
    if (ids.some((id) => !(id >= 0 && id < this.settings.vocab_size))) {
      throw refusal("A message has characters for which this model has no token. Remove them.");
    }
    return { ids: [...chat.prefix, ...ids], text };
  }

  private alias(id: number): string {
    return `\u{10fffd}${this.key}${id}x`;
  }

  /**
   * Counts the control tokens that the template itself writes. A template that joins or cuts texts
   * could assemble a control token's name, but not once the messages have lost their brackets.
   */
  private countTemplateControls(messages: Turn[], variables: Record<string, unknown>): number {
    const blank = (text: string) =>
      text
        .split(new RegExp(`(${THINKING.source})`))
        .map((part, index) => (index % 2 ? part : part.replace(/[<[|]/g, "_")))
        .join("")
        .replace(this.controlNames, "_");
    const text = this.render(...eachText([messages, variables] as const, blank));
    return text.match(this.controlNames)?.length ?? 0;
  }

  private render(messages: Turn[], variables: Record<string, unknown>): string {
    const usual = { ...this.settings.chat.variables, add_generation_prompt: true };
    try {
      return this.template.render({ ...usual, ...variables, messages, tools: null });
    } catch (error) {
      throw refusal(`The model's chat template refuses these messages: ${messageOf(error)}`);
    }
  }
}

export function tooLong(tokens: number | string, context: number): Error {
  return refusal(
    `The prompt has ${tokens} tokens, but the context holds ${context}, the reply included. ` +
      "Leave out the oldest messages, or package the model with a larger --context-window-size.",
  );
}

/** Copies a JSON value, with `change` applied to every string and key. */
function eachText<T>(value: T, change: (text: string) => string): T {
  return JSON.parse(JSON.stringify(value), (_, each) => {
    if (typeof each === "string") return change(each);
    if (typeof each !== "object" || each === null || Array.isArray(each)) return each;
    return Object.fromEntries(Object.entries(each).map(([key, inner]) => [change(key), inner]));
  });
}

/**
 * Greedy longest-match encoding for a `WordLevel` model, which the library lacks. The pre-tokenizer
 * has already mapped each byte to one character.
 */
function takeLongestMatches(tokenizer: Tokenizer, vocabulary: Record<string, number>): void {
  const longest = Object.keys(vocabulary).reduce((most, each) => Math.max(most, each.length), 1);
  Object.assign(tokenizer.model ?? {}, {
    encode(texts: string[]): string[] {
      const tokens: string[] = [];
      for (const text of texts) {
        for (let at = 0, size = 0; at < text.length; at += size) {
          size = Math.min(longest, text.length - at);
          while (size > 1 && !Object.hasOwn(vocabulary, text.slice(at, at + size))) size--;
          tokens.push(text.slice(at, at + size));
        }
      }
      return tokens;
    },
  });
}
