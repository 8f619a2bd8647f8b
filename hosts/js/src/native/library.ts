/** TVM's functions, and those of a compiled library, by name. */
import { ModelbayError } from "../errors";
import { type Argument, type Handle, host } from "./host";

const found = new Map<string, Handle>();

export function tvm(name: string, ...args: Argument[]): Handle {
  const function_ = found.get(name) ?? host.global(name);
  if (!function_) throw new ModelbayError("device", `TVM's runtime lacks ${name}. Use TVM 0.27.`);
  found.set(name, function_);
  return host.call(function_, ...args);
}

export function loadLibrary(path: string): Handle {
  return tvm("ffi.ModuleLoadFromFile", path);
}

export function functionOf(module: Handle, name: string): Handle {
  const function_ = tvm("ffi.ModuleGetFunction", module, name, true);
  if (!function_) throw new ModelbayError("bundle", `The model's library lacks ${name}.`);
  return function_;
}
