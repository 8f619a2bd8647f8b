// Writes dist/browser, which `modelbay package` copies into a bundle, and the script of libmodelbay.
import { copyFileSync } from "node:fs";
import { buildSync } from "esbuild";

const common = { bundle: true, minify: true, target: "es2022", legalComments: "eof" };
buildSync({
  ...common,
  entryPoints: ["modelbay", "worker", "page"].map((name) => `src/browser/${name}.ts`),
  format: "esm",
  outdir: "dist/browser",
  external: ["fs", "path", "perf_hooks", "ws", "crypto"], // TVM's runtime wants them only in Node.js.
});
copyFileSync("src/browser/index.html", "dist/browser/index.html");
buildSync({ ...common, entryPoints: ["src/native/main.ts"], outfile: "dist/native.js" });
