/** Incremental detokenizing: a reply's tokens become deltas of thinking and of text. */
import { decode, type Settings } from "./bundle";

export interface Delta {
  content?: string;
  reasoning_content?: string;
}

/** `vocabulary.bin`: where each token's bytes start and the last ends, as uint32; then the bytes. */
export class Vocabulary {
  private readonly starts: Uint32Array;

  constructor(
    private readonly file: Uint8Array,
    size: number,
  ) {
    this.starts = new Uint32Array(file.buffer, file.byteOffset, size + 1);
  }

  bytesOf(token: number): Uint8Array {
    return this.file.subarray(this.starts[token], this.starts[token + 1]);
  }
}

/** Holds back incomplete characters, and text that may begin a thinking tag or a stop string. */
export class Reply {
  /** Whether a stop string has been reached. */
  stopped = false;
  private bytes: number[] = [];
  private held = "";
  private prefix: string;
  /** "thought" is after the thinking, while further tags may come before the answer. */
  private place: "start" | "thinking" | "thought" | "answer";
  private hasThought = false;

  constructor(
    private readonly chat: Settings["chat"],
    private readonly stops: string[],
    prompt: string,
  ) {
    this.prefix = chat.reply_prefix;
    const opened = chat.thinking && prompt.trimEnd().endsWith(chat.thinking.start);
    this.place = opened ? "thinking" : chat.thinking ? "start" : "answer";
  }

  add(bytes: Uint8Array): Delta {
    this.bytes.push(...bytes);
    this.held += decode(Uint8Array.from(this.bytes.splice(0, wholeCharacters(this.bytes))));
    return this.release(false);
  }

  /** Flushes what was held back. An incomplete last character is dropped. */
  finish(): Delta {
    return this.stopped ? {} : this.release(true);
  }

  private release(final: boolean): Delta {
    if (this.prefix) {
      if (!final && this.prefix.startsWith(this.held) && this.held !== this.prefix) return {};
      if (this.held.startsWith(this.prefix)) this.take(this.prefix.length);
      this.prefix = "";
    }
    const thinking = this.chat.thinking ? this.readThinking(this.chat.thinking, final) : "";
    const content = this.place === "answer" ? this.readAnswer(final) : "";
    return { ...(thinking && { reasoning_content: thinking }), ...(content && { content }) };
  }

  private readThinking(marks: NonNullable<Settings["chat"]["thinking"]>, final: boolean): string {
    let thinking = "";
    while (this.place !== "answer") {
      if (this.place === "thinking") {
        if (!this.hasThought) this.held = this.held.trimStart();
        const end = this.held.indexOf(marks.end);
        const free = end >= 0 ? end : this.held.length - this.unfinished([marks.end], final);
        thinking += this.take(this.held.slice(0, free).trimEnd().length);
        this.hasThought ||= thinking !== "";
        if (end < 0) break;
        this.place = "thought";
      }
      const rest = this.held.trimStart();
      const all = [marks.start, marks.end, ...marks.headers];
      const mark = all.find((each) => rest.startsWith(each));
      if (mark) {
        this.held = rest.slice(mark.length);
        this.place = mark === marks.start ? "thinking" : "thought";
      } else if (!final && all.some((each) => each.startsWith(rest))) {
        break;
      } else {
        // The lines after the thinking are the format's, but the indentation is the answer's.
        if (this.place === "thought") this.held = this.held.replace(/^\s*\n|^\s+/, "");
        this.place = "answer";
      }
    }
    return thinking;
  }

  private readAnswer(final: boolean): string {
    // The stop string that is complete first wins, however the text was cut into tokens.
    const [first] = this.stops
      .map((stop) => ({ at: this.held.indexOf(stop), length: stop.length }))
      .filter(({ at }) => at >= 0)
      .sort((a, b) => a.at + a.length - b.at - b.length || a.at - b.at);
    this.stopped = first !== undefined;
    return this.take(first?.at ?? this.held.length - this.unfinished(this.stops, final));
  }

  /** The length of the longest suffix of the held text that is a prefix of one of the marks. */
  private unfinished(marks: string[], final: boolean): number {
    const longest = marks.reduce((most, mark) => Math.max(most, mark.length - 1), 0);
    let length = final ? 0 : Math.min(this.held.length, longest);
    while (length && !marks.some((mark) => mark.startsWith(this.held.slice(-length)))) length--;
    return length;
  }

  private take(length: number): string {
    const taken = this.held.slice(0, length);
    this.held = this.held.slice(length);
    return taken;
  }
}

/** How many of the bytes come before a last UTF-8 character that is not yet complete. */
function wholeCharacters(bytes: number[]): number {
  for (let back = 1; back <= Math.min(3, bytes.length); back++) {
    const size = Math.clz32(~(bytes[bytes.length - back] << 24)); // Its leading ones.
    if (size !== 1) return size > back && size <= 4 ? bytes.length - back : bytes.length;
  }
  return bytes.length;
}
