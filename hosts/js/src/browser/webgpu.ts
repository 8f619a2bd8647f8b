/** TVM's web runtime, with a bundle's library, on the browser's GPU. */
import * as tvmjs from "@mlc-ai/web-runtime";
import { ModelbayError } from "../errors";
import { bytesIn, dtypeOf, type HostTensor, type Machine } from "../runner";

type Handle = tvmjs.TVMObject;

export async function requestDevice(): Promise<GPUDevice> {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) {
    const advice = isSecureContext
      ? "Use a browser and a graphics driver that have it."
      : "Open the page over HTTPS, or from localhost.";
    throw new ModelbayError("device", `WebGPU is not available here. ${advice}`);
  }
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  return adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
}

export class WebGpuMachine implements Machine<Handle> {
  private readonly function: tvmjs.PackedFunc;
  private readonly gpu: tvmjs.DLDevice;
  /** WebGPU reports a failure only here, and goes on with wrong values. */
  private failure: string | null = null;

  private constructor(
    private readonly tvm: tvmjs.Instance,
    private readonly device: GPUDevice,
  ) {
    device.addEventListener("uncapturederror", (event) => {
      this.failure ??= (event as GPUUncapturedErrorEvent).error.message;
    });
    device.lost.then(({ message }) => {
      this.failure ??= message;
    });
    tvm.initWebGPU(device);
    this.gpu = tvm.webgpu();
    this.function = this.persistent(() => {
      const machine = tvm.detachFromCurrentScope(tvm.createVirtualMachine(this.gpu));
      return machine.getFunction("step");
    });
  }

  static async start(wasm: Uint8Array<ArrayBuffer>, device: GPUDevice): Promise<WebGpuMachine> {
    const tvm = await tvmjs.instantiate(wasm.buffer, tvmjs.createPolyfillWASI());
    return new WebGpuMachine(tvm, device);
  }

  tensor(shape: number[], dtype: string, bytes?: Uint8Array): Handle {
    const [size, most] = [bytesIn(shape, dtype), this.device.limits.maxStorageBufferBindingSize];
    if (size > most) {
      throw new ModelbayError(
        "device",
        `A tensor takes ${Math.ceil(size / 2 ** 20)} MiB, and this GPU allows ` +
          `${Math.floor(most / 2 ** 20)}. Package a smaller model, quantization or context.`,
      );
    }
    const tensor = this.persistent(() => this.tvm.empty(shape, dtype, this.gpu));
    return bytes ? tensor.copyFromRawBytes(bytes) : tensor;
  }

  list(items: (Handle | number | null)[]): Handle {
    const typed = items.map((x) => (typeof x === "number" ? this.tvm.scalar(x, "int64") : x));
    return this.persistent(() => this.tvm.makeTVMArray(typed));
  }

  async step(persistent: Handle[], inputs: (HostTensor | null)[], stream: number, watched: number) {
    const { tvm } = this;
    tvm.beginScope();
    try {
      const tensors = inputs.map((input) => {
        if (!input) return null;
        const { buffer, byteOffset, byteLength } = input.values;
        const tensor = tvm.empty(input.shape, dtypeOf(input), this.gpu);
        return tensor.copyFromRawBytes(new Uint8Array(buffer, byteOffset, byteLength));
      });
      const results: tvmjs.TVMArray = this.function(...persistent, ...tensors);
      const copies = [results.get(stream) as tvmjs.Tensor, tensors[watched]].map(
        (tensor) => tensor && tvm.empty(tensor.shape, "int32", tvm.cpu()).copyFrom(tensor),
      );
      await this.gpu.sync();
      if (this.failure !== null) throw new Error(this.failure);
      const [tokens, table] = copies.map((copy) => copy?.toArray() ?? null);
      return [tokens, table] as [Int32Array, Int32Array | null];
    } catch (error) {
      const advice = "Close other tabs and load it again, or package a smaller model.";
      throw new ModelbayError("device", `The GPU failed (${this.failure ?? error}). ${advice}`);
    } finally {
      tvm.endScope();
    }
  }

  freeTemporaries(): void {
    this.tvm.withNewScope(() => this.tvm.getGlobalFunc("vm.builtin.memory_manager.clear")());
  }

  private persistent<T extends tvmjs.Disposable>(make: () => T): T {
    return this.tvm.withNewScope(() => this.tvm.detachFromCurrentScope(make()));
  }
}
