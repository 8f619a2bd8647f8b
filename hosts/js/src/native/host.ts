/** What hosts/native/src/bindings.c gives this script, and the web's globals that QuickJS lacks. */

/** An opaque reference to a TVM value. */
export type Handle = { readonly handle: unique symbol };
export type Argument = Handle | number | string | boolean | null;

/** Memory from `mapFile` and `allocate` lasts until the engine is closed. */
export const host = (globalThis as unknown as { host: Host }).host;

interface Host {
  machine: string;
  system: string;
  supports(instructionSet: string): boolean;
  mapFile(path: string): ArrayBuffer;
  allocate(bytes: number): ArrayBuffer;
  address(bytes: Uint8Array): number;
  crc32(bytes: Uint8Array): number;
  encode(text: string): ArrayBuffer;
  decode(bytes: Uint8Array): string;
  global(name: string): Handle | null;
  call(function_: Handle, ...args: Argument[]): Handle;
  dtype(name: string): Handle;
  device(type: number): Handle;
  /** A tensor over the bytes, without a copy. They must come from `mapFile` or `allocate`. */
  view(bytes: Uint8Array, dtype: Handle, ...shape: number[]): Handle;
  /** Calls a function on a new thread. Closing waits for it. */
  spawn(function_: Handle, first: number, second: number): void;
  send(json: string): void;
  isStopped(): boolean;
}

const MONTHS =
  "January February March April May June July August September October November December";

Object.assign(globalThis, {
  console: { warn() {} },
  TextEncoder: class {
    encode = (text: string) => new Uint8Array(host.encode(text));
  },
  TextDecoder: class {
    decode = host.decode;
  },
  Intl: {
    // Templates ask it only for the names of months.
    DateTimeFormat: class {
      format: (date: Date) => string;
      constructor(_: unknown, { month }: { month: string }) {
        this.format = (date) =>
          MONTHS.split(" ")[date.getMonth()].slice(0, month === "long" ? 9 : 3);
      }
    },
  },
});
