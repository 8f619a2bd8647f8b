/** The worker that holds the model, so that the page never waits for it. */
import { readJson, type Settings } from "../bundle";
import { Chat } from "../chat";
import { ModelbayError, messageOf } from "../errors";
import { openBundle } from "./download";
import type { Order, Report } from "./messages";
import { requestDevice, WebGpuMachine } from "./webgpu";

let chat: Chat;
/** Orders are carried out in turn, since there is one conversation's state. */
let queue = Promise.resolve();
const wanted = new Set<number>();

const report = (message: Report) => postMessage(message);

async function load(id: number, url: string): Promise<void> {
  const device = await requestDevice(); // Before anything is downloaded.
  const read = await openBundle(url, (part) => report({ id, kind: "part", part }));
  const settings = await readJson<Settings>(read, "settings.json");
  if (settings.target.machine !== "wasm32" || settings.library === null) {
    const advice = "Package the model with --device webgpu.";
    throw new ModelbayError("bundle", `The bundle is for ${settings.target.name}. ${advice}`);
  }
  const machine = await WebGpuMachine.start(await read(settings.library), device);
  chat = await Chat.load(machine, settings, read);
}

async function carryOut(order: Exclude<Order, { kind: "stop" }>): Promise<void> {
  const { id } = order;
  try {
    if (order.kind === "load") {
      await load(id, order.url);
    } else {
      const isStopped = () => !wanted.has(id);
      await chat.answer(order.request, (part) => report({ id, kind: "part", part }), isStopped);
    }
    report({ id, kind: "done" });
  } catch (error) {
    const blame = error instanceof ModelbayError ? error.kind : "device";
    report({ id, kind: "failed", blame, message: messageOf(error) });
  }
  wanted.delete(id);
}

addEventListener("message", ({ data: order }: MessageEvent<Order>) => {
  if (order.kind === "stop") {
    wanted.delete(order.id);
  } else {
    wanted.add(order.id);
    queue = queue.then(() => carryOut(order));
  }
});
