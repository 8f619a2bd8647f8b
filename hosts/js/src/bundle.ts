/** What `modelbay package` writes. docs/shipping.md describes the files. */
import { ModelbayError } from "./errors";

const VERSION = 1;

export interface Checksums {
  bytes: number;
  sha256: string;
  crc32: number;
}

export type Listing = Record<string, Checksums>;

export interface Sampling {
  temperature: number;
  top_p: number;
  top_k: number;
  min_p: number;
  repetition_penalty: number;
}

export interface Settings {
  name: string;
  target: { name: string; kind: string; machine: string; system: string };
  /** A file; or null, if the application has linked it in with `system_lib_prefix`. */
  library: string | null;
  system_lib_prefix: string | null;
  thread_pool: string | null;
  vocab_size: number;
  context: number;
  prefill_chunk_size: number;
  /** Where each of the manifest's weights lies. */
  weights: { file: string; offset: number }[];
  /** Rope frequencies, in radians per position, by the index of the step input that needs them. */
  ropes: Record<string, { short: number[]; long: number[]; magnitude: number }>;
  /** A sequence longer than this uses the `long` frequencies, at every position. */
  long_above: number | null;
  /** Whether the kernels report keys or values that overflow float16. */
  checks_overflow: boolean;
  chat: {
    variables: Record<string, string>;
    /** The token ids, such as BOS, that go before the rendered template. */
    prefix: number[];
    /** The tokens that only the template may write. */
    controls: Record<string, number>;
    stop_tokens: number[];
    stop_strings: string[];
    /** Dropped from the start of a reply. */
    reply_prefix: string;
    thinking: { start: string; end: string; headers: string[] } | null;
  };
  sampling: Sampling & { states_top_k: boolean; max_tokens: number | null; suppressed: number[] };
}

export interface Input {
  kind: string;
  number?: number;
  width?: number;
  entry_point?: string;
  of?: Input;
}

export interface Call {
  number: number;
  inputs: Input[];
  weights: number[];
  outputs: string[];
}

export interface Manifest {
  weights: { shape: number[]; dtype: string }[];
  states: { kind: "PagedState" | "SlotState"; shape: number[]; dtype: string }[];
  skipping_block: number;
  step: { calls: number; inputs: Input[]; streams: Record<string, number> };
  embed: Call;
  blocks: Call[];
  entry_points: Record<string, Call>;
}

/** Gives a file of the bundle, after checking it against the listing. */
export type Read = (name: string) => Promise<Uint8Array<ArrayBuffer>>;

export function decode(bytes: Uint8Array): string {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
}

export async function readJson<T>(read: Read, name: string): Promise<T> {
  return JSON.parse(decode(await read(name)));
}

export function damaged(name: string): ModelbayError {
  const advice = "Copy the bundle again, or make it again with `modelbay package`.";
  return new ModelbayError("bundle", `The bundle's ${name} is missing or damaged. ${advice}`);
}

export function parseListing(bytes: Uint8Array): Listing {
  let about: { version?: unknown; files?: Listing } | null;
  try {
    about = JSON.parse(decode(bytes).trimStart());
  } catch {
    throw damaged("bundle.json");
  }
  if (typeof about?.version === "number" && about.version !== VERSION) {
    throw new ModelbayError(
      "bundle",
      `The bundle has version ${about.version}, and this host reads version ${VERSION}. ` +
        "Make both with the same release of modelbay.",
    );
  }
  if (about?.version !== VERSION || !about.files?.["settings.json"]) throw damaged("bundle.json");
  return about.files;
}
