/** A WebGPU bundle behind OpenAI's chat interface. The model runs in a worker. */
import type { ChatCompletion, ChatCompletionChunk } from "../chat";
import { ModelbayError } from "../errors";
import type { ChatRequest } from "../request";
import type { Command, Progress, Report } from "./messages";

export type { ChatCompletion, ChatCompletionChunk, ChatRequest, Progress };
export { ModelbayError };

export interface RequestOptions {
  /** Ends the reply after the step under way. Its `finish_reason` is then "abort". */
  signal?: AbortSignal;
}

export interface Completions {
  create(
    request: ChatRequest & { stream: true },
    options?: RequestOptions,
  ): Promise<AsyncIterable<ChatCompletionChunk>>;
  create(request: ChatRequest, options?: RequestOptions): Promise<ChatCompletion>;
}

export class Engine {
  /** Requests are answered one after another. */
  readonly chat = { completions: { create: this.create.bind(this) } as Completions };
  private readonly worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  private readonly open = new Map<number, ReadableStreamDefaultController>();
  private lastId = 0;
  private closed: ModelbayError | null = null;

  private constructor() {
    this.worker.onmessage = ({ data }: MessageEvent<Report>) => this.receive(data);
    this.worker.onerror = ({ message }) =>
      this.end(`The worker failed (${message ?? "worker.js must lie beside modelbay.js"}).`);
  }

  /** `url` is the bundle's folder. */
  static async load(
    url: string | URL,
    options: { onProgress?: (progress: Progress) => void } = {},
  ): Promise<Engine> {
    const folder = new URL(url, location.href);
    folder.pathname = folder.pathname.replace(/\/?$/, "/");
    const engine = new Engine();
    try {
      const command = { id: ++engine.lastId, kind: "load", url: folder.href } as const;
      for await (const progress of partsOf<Progress>(engine.ask(command))) {
        options.onProgress?.(progress);
      }
    } catch (error) {
      engine.close();
      throw error;
    }
    return engine;
  }

  /** Frees the model. Requests that are under way fail. */
  close(): void {
    this.end("The engine has been closed. Load it again.");
  }

  private async create(request: ChatRequest, { signal }: RequestOptions = {}) {
    const id = ++this.lastId;
    const reader = this.ask({ id, kind: "chat", request });
    const stop = () => this.worker.postMessage({ id, kind: "stop" } satisfies Command);
    if (signal?.aborted) stop();
    signal?.addEventListener("abort", stop, { once: true });
    const { value: first } = await reader.read(); // Throws here if the request is refused.
    return request.stream ? partsOf<ChatCompletionChunk>(reader, first) : first;
  }

  private ask(command: Command): ReadableStreamDefaultReader {
    if (this.closed) throw this.closed;
    this.worker.postMessage(command);
    return new ReadableStream({
      start: (controller) => void this.open.set(command.id, controller),
      cancel: () => {
        this.open.delete(command.id);
        this.worker.postMessage({ id: command.id, kind: "stop" } satisfies Command);
      },
    }).getReader();
  }

  private receive(report: Report): void {
    const controller = this.open.get(report.id);
    if (report.kind === "part") {
      controller?.enqueue(report.part);
      return;
    }
    this.open.delete(report.id);
    if (report.kind === "done") controller?.close();
    else controller?.error(new ModelbayError(report.blame, report.message));
  }

  private end(reason: string): void {
    this.closed ??= new ModelbayError("device", reason);
    this.worker.terminate();
    for (const controller of this.open.values()) controller.error(this.closed);
    this.open.clear();
  }
}

/** Iterates over a stream, which Safari cannot do itself. Leaving the loop cancels the work. */
async function* partsOf<T>(reader: ReadableStreamDefaultReader<T>, first?: T): AsyncIterable<T> {
  try {
    if (first) yield first;
    for (let next = await reader.read(); !next.done; next = await reader.read()) yield next.value;
  } finally {
    await reader.cancel();
  }
}
