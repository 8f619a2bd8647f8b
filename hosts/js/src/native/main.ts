/** The functions that libmodelbay calls. Each resolves to null, or to a status and a message. */
import { damaged, parseListing, type Read, readJson, type Settings } from "../bundle";
import { Chat } from "../chat";
import { ModelbayError, messageOf } from "../errors";
import { refusal } from "../request";
import { host } from "./host";
import { loadLibrary, tvm } from "./library";
import { checkSize, DEVICE_TYPES, NativeMachine } from "./machine";
import { ThreadPool } from "./pool";

/** As `modelbay_status` in modelbay.h. */
const STATUS = { request: 1, bundle: 2, device: 3 };

let chat: Chat;
let pool: ThreadPool | null = null;

async function open(folder: string, threads: number): Promise<void> {
  const map = (name: string) => {
    try {
      return new Uint8Array(host.mapFile(`${folder}/${name}`));
    } catch (error) {
      const advice = "Give a whole folder that `modelbay package` has written.";
      const cause = `Cannot read ${folder}/${name} (${messageOf(error)}).`;
      throw new ModelbayError("bundle", `${cause} ${advice}`);
    }
  };
  const listing = parseListing(map("bundle.json"));
  const read: Read = async (name) => {
    checkSize(listing[name]?.bytes ?? 0); // Only a single weight makes so large a file.
    const [bytes, listed] = [map(name), listing[name]];
    if (bytes.length !== listed?.bytes || host.crc32(bytes) !== listed.crc32) throw damaged(name);
    return bytes;
  };
  const checked = (name: string) => read(name).then(() => `${folder}/${name}`);
  const settings = await readJson<Settings>(read, "settings.json");
  checkTarget(settings.target);
  pool = settings.thread_pool ? new ThreadPool(await checked(settings.thread_pool), threads) : null;
  const library = settings.library
    ? loadLibrary(await checked(settings.library))
    : tvm("ffi.SystemLib", settings.system_lib_prefix);
  const machine = new NativeMachine(library, DEVICE_TYPES[settings.target.kind], pool);
  chat = await Chat.load(machine, settings, read);
  pool?.start(threads);
}

function checkTarget({ name, kind, machine, system }: Settings["target"]): void {
  let obstacle = "";
  if (machine !== host.machine || system !== host.system || !(kind in DEVICE_TYPES)) {
    obstacle = `this is ${host.machine} ${host.system}. Package the model for it, with --host`;
  } else if (kind === "cpu" && !host.supports(name)) {
    obstacle = "this processor lacks that. Package the model with another --device cpu:ISA";
  } else if (!host.global(`device_api.${kind}`)) {
    obstacle = `TVM's runtime has no ${kind} here. Link the application with TVM's support for it`;
  }
  if (obstacle) {
    const made = `The bundle is for ${name} on ${machine} ${system}`;
    throw new ModelbayError("bundle", `${made}, but ${obstacle}.`);
  }
}

async function answer(text: string): Promise<void> {
  let request: unknown;
  try {
    request = JSON.parse(text);
  } catch (error) {
    throw refusal(`The request is not JSON (${messageOf(error)}).`);
  }
  await chat.answer(request, (part) => host.send(JSON.stringify(part)), host.isStopped);
}

async function close(): Promise<void> {
  pool?.stop();
}

function outcome(error: unknown): [number, string] {
  return [STATUS[error instanceof ModelbayError ? error.kind : "device"], messageOf(error)];
}

for (const [name, work] of Object.entries({ open, answer, close })) {
  const reported = (text: string, number: number) => work(text, number).then(() => null, outcome);
  Object.assign(globalThis, { [name]: reported });
}
