/** The messages between threads: the page sends commands, and the worker sends reports. */
import type { ChatCompletion, ChatCompletionChunk } from "../chat";
import type { ModelbayError } from "../errors";

export interface Progress {
  /** Bytes so far, from the network or from the browser's cache. */
  loaded: number;
  total: number;
}

export type Command =
  | { id: number; kind: "load"; url: string }
  | { id: number; kind: "chat"; request: unknown }
  | { id: number; kind: "stop" };

export type Report =
  | { id: number; kind: "part"; part: Progress | ChatCompletionChunk | ChatCompletion }
  | { id: number; kind: "done" }
  | { id: number; kind: "failed"; blame: ModelbayError["kind"]; message: string };
