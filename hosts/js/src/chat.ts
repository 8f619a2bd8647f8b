/** The loop that both hosts run: a request to chunks, one conversation at a time. */
import { decode, type Manifest, type Read, readJson, type Settings } from "./bundle";
import { Prompter, type TokenizerFile, tooLong } from "./prompt";
import { type Delta, Reply, Vocabulary } from "./reply";
import { type CheckedRequest, checkRequest, refusal } from "./request";
import { type Machine, Runner } from "./runner";
import { Sampler } from "./sampler";

export type FinishReason = "stop" | "length" | "abort";

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  prompt_tokens_details: { cached_tokens: number };
}

interface Envelope<Kind, Choice> {
  id: string;
  object: Kind;
  created: number;
  model: string;
  choices: (Choice & { index: 0; token_ids?: number[] })[];
  usage?: Usage;
  prompt_token_ids?: number[];
}

export type ChatCompletionChunk = Envelope<
  "chat.completion.chunk",
  { delta: Delta & { role?: "assistant" }; finish_reason: FinishReason | null }
>;
export type ChatCompletion = Envelope<
  "chat.completion",
  { message: Delta & { role: "assistant"; content: string }; finish_reason: FinishReason }
>;

export class Chat {
  private constructor(
    private readonly settings: Settings,
    private readonly prompter: Prompter,
    private readonly vocabulary: Vocabulary,
    private readonly runner: Runner,
  ) {}

  static async load(machine: Machine, settings: Settings, read: Read): Promise<Chat> {
    const template = decode(await read("chat_template.jinja"));
    const tokenizer = await readJson<TokenizerFile>(read, "tokenizer.json");
    const manifest = await readJson<Manifest>(read, "manifest.json");
    return new Chat(
      settings,
      new Prompter(template, tokenizer, settings),
      new Vocabulary(await read("vocabulary.bin"), settings.vocab_size),
      await Runner.load(machine, manifest, settings, read),
    );
  }

  /** Calls `send` with each chunk, or once with the whole reply. `isStopped` is asked each step. */
  async answer(
    given: unknown,
    send: (part: ChatCompletionChunk | ChatCompletion) => void,
    isStopped: () => boolean,
  ): Promise<void> {
    const request = checkRequest(given, this.settings);
    const { ids: prompt, text } = this.prompter.encode(request.messages, request.variables);
    if (!prompt.length) throw refusal("The prompt is empty. Give it at least one token.");
    if (prompt.length >= this.settings.context) throw tooLong(prompt.length, this.settings.context);
    const head = {
      id: `chatcmpl-${Math.random().toString(36).slice(2)}`,
      created: Math.floor(Date.now() / 1000),
      model: this.settings.name,
    };
    const chunk = { ...head, object: "chat.completion.chunk" as const };
    const promptIds = request.withIds ? { prompt_token_ids: prompt } : {};
    const withIds = (token_ids: number[]) => (request.withIds ? { token_ids } : {});
    const message = { role: "assistant" as const, content: "", reasoning_content: "" };
    const report = (delta: Delta, tokens: number[], finish_reason: FinishReason | null) => {
      message.content += delta.content ?? "";
      message.reasoning_content += delta.reasoning_content ?? "";
      if (request.stream && (finish_reason || request.withIds || Object.keys(delta).length)) {
        send({ ...chunk, choices: [{ index: 0, delta, finish_reason, ...withIds(tokens) }] });
      }
    };
    if (request.stream) {
      const delta = { role: message.role, content: "" };
      send({ ...chunk, ...promptIds, choices: [{ index: 0, delta, finish_reason: null }] });
    }
    const cached_tokens = this.runner.rewind(prompt);
    const reply = new Reply(this.settings.chat, request.stopStrings, text);
    const sequence = [...prompt];
    const finish_reason = await this.generate(request, sequence, reply, report, isStopped);
    report(reply.finish(), [], finish_reason);
    const usage = {
      prompt_tokens: prompt.length,
      completion_tokens: sequence.length - prompt.length,
      total_tokens: sequence.length,
      prompt_tokens_details: { cached_tokens },
    };
    if (!request.stream) {
      const whole = { ...message, reasoning_content: message.reasoning_content || undefined };
      const choice = { message: whole, finish_reason, ...withIds(sequence.slice(prompt.length)) };
      const object = "chat.completion";
      send({ ...head, object, ...promptIds, choices: [{ index: 0, ...choice }], usage });
    } else if (request.withUsage) {
      send({ ...chunk, choices: [], usage });
    }
  }

  private async generate(
    request: CheckedRequest,
    sequence: number[],
    reply: Reply,
    report: (delta: Delta, tokens: number[], reason: null) => void,
    isStopped: () => boolean,
  ): Promise<FinishReason> {
    const sampler = new Sampler(request.sampling, sequence);
    const end = Math.min(sequence.length + request.maxTokens, this.settings.context);
    while (sequence.length < end) {
      const draw = sampler.next();
      let token: number | null = null;
      while (token === null) {
        if (isStopped()) return "abort";
        token = await this.runner.advance(sequence, draw);
      }
      sequence.push(token);
      sampler.record(token);
      const ends = request.stopTokens.includes(token);
      report(ends ? {} : reply.add(this.vocabulary.bytesOf(token)), [token], null);
      if (ends || reply.stopped) return "stop";
    }
    return "length";
  }
}
