/** Runs prefill and decode steps for one sequence, and owns its KV cache and recurrent state. */
import type { Input, Manifest, Read, Settings } from "./bundle";
import { ModelbayError } from "./errors";
import type { Draw } from "./sampler";

export interface HostTensor {
  shape: number[];
  values: Int32Array | Uint32Array | Float32Array;
}

/** TVM's runtime with a bundle's library. `Handle` is any value of TVM's. */
export interface Machine<Handle = unknown> {
  /** A tensor that lives as long as the machine. Without `bytes`, it is uninitialized. */
  tensor(shape: number[], dtype: string, bytes?: Uint8Array): Handle;
  list(items: (Handle | number | null)[]): Handle;
  /**
   * Calls the library's `step` with the two `persistent` arguments, then the inputs. Returns the
   * output at index `stream`, and the input at index `watched` (or none, for -1) after the call.
   */
  step(
    persistent: Handle[],
    inputs: (HostTensor | null)[],
    stream: number,
    watched: number,
  ): Promise<[Int32Array, Int32Array | null]>;
  /** Give back the memory that earlier steps needed. */
  freeTemporaries(): void;
}

const PAGE = 64;
/** The two slots of recurrent state. */
const [LIVE, SNAPSHOT] = [0, 1];
/** How many of a prompt's last tokens a chat template may rewrite in the next turn. */
const REWRITTEN_TOKENS = 16;
const ROW_FIELDS = 5;

export function dtypeOf({ values }: HostTensor): string {
  if (values instanceof Float32Array) return "float32";
  return values instanceof Int32Array ? "int32" : "uint32";
}

export function bytesIn(shape: number[], dtype: string): number {
  return shape.reduce((bytes, size) => bytes * size, Number(dtype.replace(/\D/g, "")) / 8);
}

export class Runner {
  /** The tokens whose KV cache and recurrent state are valid. */
  private tokens: number[] = [];
  /** How many of those tokens the `SNAPSHOT` slot has seen; 0 if there is no snapshot. */
  private snapshot = 0;
  private nextSnapshot = 0;
  private long = false;
  private readonly recurrent: boolean;
  /** For each input of a step, whether any call that a host makes reads it. */
  private readonly isUsed: boolean[];

  private constructor(
    private readonly machine: Machine,
    private readonly manifest: Manifest,
    private readonly settings: Settings,
    private readonly persistent: unknown[],
  ) {
    this.recurrent = manifest.states.some((state) => state.kind === "SlotState");
    const read = callsOf(manifest).flatMap((call) => call.inputs.map((x) => JSON.stringify(x)));
    this.isUsed = manifest.step.inputs.map((input) => read.includes(JSON.stringify(input)));
  }

  static async load(machine: Machine, manifest: Manifest, settings: Settings, read: Read) {
    const weights: unknown[] = [];
    let shard = { file: "", bytes: new Uint8Array() };
    for (const [number, { shape, dtype }] of manifest.weights.entries()) {
      const { file, offset } = settings.weights[number];
      if (file !== shard.file) shard = { file, bytes: await read(file) };
      const bytes = shard.bytes.subarray(offset, offset + bytesIn(shape, dtype));
      weights.push(machine.tensor(shape, dtype, bytes));
    }
    const states = manifest.states.map(({ kind, shape, dtype }) => {
      const count = kind === "SlotState" ? 2 : Math.ceil(settings.context / PAGE);
      return machine.tensor([count, ...shape], dtype);
    });
    const bound: unknown[] = Array(manifest.step.calls).fill(null);
    for (const call of callsOf(manifest)) {
      const own = call.inputs.flatMap(({ kind, number = 0 }) => {
        if (kind === "StateTensor") return [states[number]];
        if (kind !== "BlockNumber") return [];
        return [machine.tensor([1], "int32", new Uint8Array(Int32Array.of(number).buffer))];
      });
      bound[call.number] = machine.list([...own, ...call.weights.map((each) => weights[each])]);
    }
    const runs = machine.list(bound.map((each) => Number(each !== null)));
    return new Runner(machine, manifest, settings, [runs, machine.list(bound)]);
  }

  /** Rolls back to the longest reusable prefix of a new prompt, and returns its length. */
  rewind(prompt: number[]): number {
    let common = 0;
    while (common < prompt.length - 1 && prompt[common] === this.tokens[common]) common++;
    if (this.snapshot > common) this.snapshot = 0;
    if (this.recurrent && common < this.tokens.length) common = this.snapshot;
    this.tokens.length = common;
    this.nextSnapshot = prompt.length - REWRITTEN_TOKENS;
    this.matchRope(prompt.length);
    this.machine.freeTemporaries();
    return this.tokens.length;
  }

  /** Computes a chunk of `sequence`. If that reaches its end, returns the token after it. */
  async advance(sequence: number[], draw: Draw): Promise<number | null> {
    this.matchRope(sequence.length);
    const { inputs, streams } = this.manifest.step;
    const start = this.tokens.length;
    const ids = sequence.slice(start, start + this.settings.prefill_chunk_size);
    const given = inputs.map((x, n) => (this.isUsed[n] ? this.input(x, n, ids, draw) : null));
    const names = Object.keys(streams);
    const table = inputs.findIndex(({ kind }) => kind === "RowTable");
    const [held, snapshot] = [this.tokens, this.snapshot];
    [this.tokens, this.snapshot] = [[], 0]; // If the step fails, no state can be trusted.
    const [[token], rows] = await this.machine.step(
      this.persistent,
      [...given, ...names.map(() => null)],
      names.indexOf(this.manifest.entry_points.tokens.outputs[0]),
      this.settings.checks_overflow ? table : -1,
    );
    if (token < 0 || rows?.some((value, at) => at % ROW_FIELDS === 4 && value >= 0)) {
      const cause = token < 0 ? "logits are not numbers" : "keys or values exceed float16";
      throw new ModelbayError("device", `The model's ${cause}. Package it with -q q0f32.`);
    }
    for (const id of ids) held.push(id);
    const saved = start < this.nextSnapshot && this.nextSnapshot < held.length;
    [this.tokens, this.snapshot] = [held, saved && this.recurrent ? this.nextSnapshot : snapshot];
    return held.length === sequence.length ? token : null;
  }

  /** Drops the cache on crossing longrope's original context, where every rotation changes. */
  private matchRope(length: number): void {
    const long = length > (this.settings.long_above ?? Infinity);
    if (long !== this.long) [this.tokens, this.snapshot, this.long] = [[], 0, long];
  }

  /** Builds an input of modelbay/manifest/inputs.py, for one chunk whose last row is sampled. */
  private input(input: Input, number: number, ids: number[], draw: Draw): HostTensor {
    const [start, rows] = [this.tokens.length, ids.length];
    const ints = (values: number[], shape = [values.length]) => ({
      shape,
      values: Int32Array.from(values),
    });
    switch (input.kind) {
      case "TokenIds":
        return ints(ids);
      case "Positions":
        return ints(ids.map((_, row) => start + row));
      case "TokenTypes":
        return ints(ids.map(() => 0));
      case "Angles":
        return this.angles(number, start, rows);
      case "RowTable": {
        const table = ids.flatMap((_, row) => {
          const end = start + row + 1;
          const save = row === rows - 1 ? LIVE : end === this.nextSnapshot ? SNAPSHOT : -1;
          return [end - 1, 0, end, this.recurrent ? save : -1, -1];
        });
        return ints(table, [rows, ROW_FIELDS]);
      }
      case "ChunkTable": {
        const slot = start === this.snapshot ? SNAPSHOT : LIVE;
        return ints([0, rows, start && this.recurrent ? slot : -1], [1, 3]);
      }
      case "PageTable": {
        const pages = Math.ceil((start + rows) / PAGE);
        return ints([...Array(pages).keys()], [1, pages]);
      }
      case "PictureRows": {
        const width = 1 + (input.width ?? 0);
        return { shape: [rows, width], values: new Float32Array(rows * width) };
      }
      case "Picks":
      case "KeptRows":
        return ints([rows - 1]);
      case "SkippedAttention":
        return ints(ids.map((_, row) => (row < rows - 1 ? this.manifest.skipping_block : -1)));
      case "Kept": {
        if (!input.of || input.of.kind === "Picks") return ints([0]);
        const { shape, values } = this.input(input.of, number, ids, draw);
        return { shape: [1, ...shape.slice(1)], values: values.slice(-values.length / rows) };
      }
      case "Draws":
        return { shape: [1, draw.fields.length], values: Float32Array.from(draw.fields) };
      case "Adjustments":
        return { shape: [draw.adjustments.length / 4, 4], values: draw.adjustments };
      case "TokenMasks":
        return { shape: [1], values: new Uint32Array(1) };
    }
    throw new ModelbayError("bundle", `This host cannot give the input ${input.kind}. Upgrade it.`);
  }

  private angles(number: number, start: number, rows: number): HostTensor {
    const rope = this.settings.ropes[number];
    const turns = this.long ? rope.long : rope.short;
    const values = new Float32Array(2 * turns.length * rows);
    for (let row = 0; row < rows; row++) {
      for (let pair = 0, at = 2 * turns.length * row; pair < turns.length; pair++, at++) {
        values[at] = Math.cos((start + row) * turns[pair]) * rope.magnitude;
        values[at + turns.length] = Math.sin((start + row) * turns[pair]) * rope.magnitude;
      }
    }
    return { shape: [rows, 2 * turns.length], values };
  }
}

function callsOf(manifest: Manifest) {
  return [manifest.embed, ...manifest.blocks, manifest.entry_points.tokens];
}
