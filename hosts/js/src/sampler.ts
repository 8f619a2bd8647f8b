/** Sampling runs in the compiled library. This fills its inputs `Draws` and `Adjustments`. */
import type { CheckedRequest } from "./request";

export interface Draw {
  /** 1 / temperature, two random numbers, -1 for no mask, then min-p, top-p and top-k if used. */
  fields: number[];
  /** Lines of four: the row to adjust (-1 for padding), a token, its penalty and its bias. */
  adjustments: Float32Array;
}

const GREEDY: Draw = { fields: [0, 1, 1, -1], adjustments: new Float32Array(4).fill(-1) };

export class Sampler {
  private readonly lines = new Map<number, number>();
  private readonly generated = new Set<number>();
  private table = GREEDY.adjustments;
  private state: number;

  constructor(
    private readonly sampling: CheckedRequest["sampling"],
    prompt: number[],
  ) {
    this.state = Number(BigInt.asIntN(32, BigInt(sampling.seed) ^ (BigInt(sampling.seed) >> 32n)));
    for (const [token, bias] of sampling.bias) this.lineOf(token)[3] = bias;
    if (sampling.repetition_penalty !== 1) {
      for (const token of prompt) this.lineOf(token)[2] = sampling.repetition_penalty;
    }
  }

  next(): Draw {
    const { temperature, min_p, top_p, top_k } = this.sampling;
    if (temperature < 1e-5) return { fields: GREEDY.fields, adjustments: this.table };
    const gap = min_p ? -Math.log(min_p) * temperature : 1e38;
    const cuts = [gap, top_p < 1 ? Math.max(top_p, 1e-30) : 0, Math.min(top_k, 2 ** 24)];
    const used = top_k ? 3 : top_p < 1 ? 2 : min_p ? 1 : 0;
    const fields = [1 / temperature, this.random(), this.random(), -1, ...cuts.slice(0, used)];
    return { fields, adjustments: this.table };
  }

  record(token: number): void {
    const { repetition_penalty, frequency_penalty, presence_penalty } = this.sampling;
    if (repetition_penalty === 1 && !frequency_penalty && !presence_penalty) return;
    const line = this.lineOf(token);
    line[2] = repetition_penalty;
    line[3] -= frequency_penalty + (this.generated.has(token) ? 0 : presence_penalty);
    this.generated.add(token);
  }

  /** A token's line of the adjustments, which is added on first use. */
  private lineOf(token: number): Float32Array {
    const line = this.lines.get(token) ?? this.lines.size;
    if (line === this.lines.size) {
      // A table of one line means none. Growing in big steps lets a GPU reuse its buffer.
      if (4 * (line + 1) >= this.table.length) {
        const larger = new Float32Array(Math.max(2 * this.table.length, 4096)).fill(-1);
        larger.set(this.table);
        this.table = larger;
      }
      this.lines.set(token, line);
      this.table.set([0, token, 1, 0], 4 * line);
    }
    return this.table.subarray(4 * line, 4 * line + 4);
  }

  /** A random number in (0, 1]: a counter, mixed by MurmurHash3's finalizer. */
  private random(): number {
    this.state = (this.state + 0x9e3779b9) | 0;
    let bits = Math.imul(this.state ^ (this.state >>> 16), 0x85ebca6b);
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
    return (((bits ^ (bits >>> 16)) >>> 0) + 1) / 2 ** 32;
  }
}
