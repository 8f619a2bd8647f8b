/** A bundle's files from a server, checked, and kept in the browser's cache by their checksums. */
import { damaged, parseListing, type Read } from "../bundle";
import { ModelbayError, messageOf } from "../errors";
import type { Progress } from "./messages";

/** The page and its scripts are listed too, but the browser has fetched those. */
const PAGE_FILES = /\.(html|js)$/;

export async function openBundle(url: string, report: (progress: Progress) => void): Promise<Read> {
  const address = (name: string) => new URL(name, url).href;
  const listing = parseListing(await download(address("bundle.json"), () => {}));
  const files = Object.entries(listing).filter(([name]) => !PAGE_FILES.test(name));
  const keys = new Map(files.map(([name, { sha256 }]) => [name, `${address(name)}?${sha256}`]));
  const total = files.reduce((sum, [, { bytes }]) => sum + bytes, 0);
  let done = 0;

  // Private windows may have no cache, and a full one refuses more. The model runs all the same.
  const cache = await caches.open(`modelbay ${url}`).catch(() => undefined);
  for (const request of (await cache?.keys()) ?? []) {
    if (![...keys.values()].includes(request.url)) await cache?.delete(request);
  }

  return async (name) => {
    const key = keys.get(name);
    if (key === undefined) throw damaged(name);
    const kept = await (await cache?.match(key))?.arrayBuffer();
    let bytes = kept && new Uint8Array(kept);
    if (!bytes || (await sha256(bytes)) !== listing[name].sha256) {
      bytes = await download(address(name), (loaded) => report({ loaded: done + loaded, total }));
      if ((await sha256(bytes)) !== listing[name].sha256) throw damaged(name);
      await cache?.put(key, new Response(bytes)).catch(() => {});
    }
    done += bytes.length;
    report({ loaded: done, total });
    return bytes;
  };
}

async function download(url: string, report: (loaded: number) => void) {
  let loaded = 0;
  const counter = new TransformStream<Uint8Array, Uint8Array>({
    transform(piece, next) {
      loaded += piece.length;
      report(loaded);
      next.enqueue(piece);
    },
  });
  try {
    const response = await fetch(url, { cache: "no-store" });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return new Uint8Array(await new Response(response.body?.pipeThrough(counter)).arrayBuffer());
  } catch (error) {
    const advice = "Check the connection, and that the server has the whole bundle.";
    throw new ModelbayError("bundle", `Cannot fetch ${url} (${messageOf(error)}). ${advice}`);
  }
}

async function sha256(bytes: Uint8Array<ArrayBuffer>): Promise<string> {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
