/** TVM's native runtime, with a bundle's library, on a CPU or a GPU. */
import { ModelbayError } from "../errors";
import { bytesIn, dtypeOf, type HostTensor, type Machine } from "../runner";
import { type Handle, host } from "./host";
import { functionOf, tvm } from "./library";
import type { ThreadPool } from "./pool";

/** DLPack's device type codes. */
export const DEVICE_TYPES: Record<string, number> = { cpu: 1, cuda: 2, opencl: 4, metal: 8 };
/** TVM's allocator types. */
const [PLAIN, POOLED] = [1, 2];

/** QuickJS has no ArrayBuffer of 2 GiB or more. */
export function checkSize(bytes: number): void {
  if (bytes < 2 ** 31) return;
  throw new ModelbayError(
    "bundle",
    `A tensor takes ${Math.ceil(bytes / 2 ** 20)} MiB, and this host needs each below 2048. ` +
      "Package a smaller model, quantization or context.",
  );
}

/** Memory for one of a step's inputs, and the tensors over it while its shape stays the same. */
interface Staging {
  bytes: Uint8Array;
  shape: string;
  onHost: Handle;
  onDevice: Handle;
}

export class NativeMachine implements Machine<Handle> {
  private readonly machine: Handle;
  private readonly function: Handle;
  private readonly staging = new Map<number, Staging>();
  private readonly token = new Int32Array(host.allocate(4));
  private readonly tokenTensor = host.view(
    new Uint8Array(this.token.buffer),
    host.dtype("int32"),
    1,
  );

  /** `pool` is null on a GPU. */
  constructor(
    library: Handle,
    private readonly deviceType: number,
    private readonly pool: ThreadPool | null,
  ) {
    this.machine = host.call(functionOf(library, "vm_load_executable"));
    const devices = [...(pool ? [] : [deviceType, 0, POOLED]), DEVICE_TYPES.cpu, 0, PLAIN];
    host.call(functionOf(this.machine, "vm_initialization"), ...devices);
    this.function = functionOf(this.machine, "step");
  }

  tensor(shape: number[], dtype: string, bytes?: Uint8Array): Handle {
    if (!this.pool && !bytes) return this.onDevice(shape, dtype);
    let memory = bytes;
    if (!memory || memory.length < 64) {
      checkSize(bytesIn(shape, dtype));
      memory = new Uint8Array(host.allocate(bytesIn(shape, dtype))); // Aligned, and it lasts.
      memory.set(bytes ?? []);
    }
    const view = host.view(memory, host.dtype(dtype), ...shape);
    if (this.pool) return view;
    const tensor = this.onDevice(shape, dtype);
    this.copy(view, tensor);
    return tensor;
  }

  list(items: (Handle | number | null)[]): Handle {
    return tvm("ffi.Array", ...items);
  }

  async step(persistent: Handle[], inputs: (HostTensor | null)[], stream: number, watched: number) {
    const staged = inputs.map((input, number) => input && this.stage(number, input));
    const run = () =>
      host.call(this.function, ...persistent, ...staged.map((x) => x?.onDevice ?? null));
    const results = this.pool ? this.pool.attached(run) : run();
    this.copy(tvm("ffi.ArrayGetItem", results, stream), this.tokenTensor);
    const table = staged[watched];
    if (table && !this.pool) this.copy(table.onDevice, table.onHost);
    const rows = table && new Int32Array(table.bytes.buffer, 0, inputs[watched]?.values.length);
    return [this.token, rows ?? null] as [Int32Array, Int32Array | null];
  }

  freeTemporaries(): void {
    if (!this.pool) tvm("vm.builtin.memory_manager.clear");
  }

  private stage(number: number, input: HostTensor): Staging {
    const { buffer, byteOffset, byteLength } = input.values;
    let staging = this.staging.get(number);
    if (staging?.shape !== String(input.shape)) {
      const fits = staging && staging.bytes.length >= byteLength;
      const bytes = (fits && staging?.bytes) || new Uint8Array(host.allocate(2 * byteLength));
      const onHost = host.view(bytes, host.dtype(dtypeOf(input)), ...input.shape);
      const onDevice = this.pool ? onHost : this.onDevice(input.shape, dtypeOf(input));
      staging = { bytes, shape: String(input.shape), onHost, onDevice };
      this.staging.set(number, staging);
    }
    staging.bytes.set(new Uint8Array(buffer, byteOffset, byteLength));
    if (!this.pool) this.copy(staging.onHost, staging.onDevice);
    return staging;
  }

  private onDevice(shape: number[], dtype: string): Handle {
    const kind = [host.dtype(dtype), host.device(this.deviceType), null];
    return tvm("runtime.TVMTensorAllocWithScope", tvm("ffi.Shape", ...shape), ...kind);
  }

  private copy(from: Handle, to: Handle): void {
    tvm("runtime.TVMTensorCopyFromTo", from, to);
    if (!this.pool) tvm("runtime.Device_StreamSync", host.device(this.deviceType), 0);
  }
}
