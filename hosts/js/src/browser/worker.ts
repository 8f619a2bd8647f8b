/** The worker that holds the model, so that the page never waits for it. */
import { readJson, type Settings } from "../bundle";
import { Chat } from "../chat";
import { ModelbayError, messageOf } from "../errors";
import { openBundle } from "./download";
import type { Command, Report } from "./messages";
import { requestDevice, WebGpuMachine } from "./webgpu";

let chat: Chat;
/** Commands run one at a time, since there is only one KV cache. */
let queue = Promise.resolve();
/** The ids of the commands that are queued or running, and have not been stopped. */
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

async function execute(command: Exclude<Command, { kind: "stop" }>): Promise<void> {
  const { id } = command;
  try {
    if (command.kind === "load") {
      await load(id, command.url);
    } else {
      const isStopped = () => !wanted.has(id);
      await chat.answer(command.request, (part) => report({ id, kind: "part", part }), isStopped);
    }
    report({ id, kind: "done" });
  } catch (error) {
    const blame = error instanceof ModelbayError ? error.kind : "device";
    report({ id, kind: "failed", blame, message: messageOf(error) });
  }
  wanted.delete(id);
}

addEventListener("message", ({ data: command }: MessageEvent<Command>) => {
  if (command.kind === "stop") {
    wanted.delete(command.id);
  } else {
    wanted.add(command.id);
    queue = queue.then(() => execute(command));
  }
});
