/** The threads behind the kernels' parallel loops, set up as modelbay/runtime/threads.py does. */
import { type Handle, host } from "./host";
import { functionOf, loadLibrary } from "./library";

const [SLICES, MOST_TASKS] = [256, 32];
/** Offsets in `%Pool` of pool.ll, in words of 32 bits. */
const [COUNT, RANGES, SIZES, TASKS] = [36, 37, 128, 128 + SLICES * 32];
const TASK_WORDS = 6;

/** Create it before loading the model's library, which binds to the pool when it is loaded. */
export class ThreadPool {
  private readonly library: Handle;
  private readonly attach: Handle;
  private readonly address: number;

  constructor(path: string, threads: number) {
    this.library = loadLibrary(path);
    this.attach = functionOf(this.library, "attach");
    const memory = host.allocate(4 * (TASKS + SLICES * MOST_TASKS * TASK_WORDS));
    const [words, ranges] = [new Int32Array(memory), splitWork(threads)];
    [words[COUNT], words[RANGES]] = [ranges.flat().length, ranges.length];
    for (const [range, tasks] of ranges.entries()) {
      words[SIZES + 32 * range + 1] = tasks.length;
      for (const [place, [number, of]] of tasks.reverse().entries()) {
        words.set([number, 0, 0, 0, of], TASKS + (range * MOST_TASKS + place) * TASK_WORDS);
      }
    }
    this.address = host.address(new Uint8Array(memory));
    host.call(functionOf(this.library, "install"));
    host.call(functionOf(this.library, "initialize"), this.address);
  }

  start(threads: number): void {
    const work = functionOf(this.library, "work");
    for (let range = 1; range < threads; range++) host.spawn(work, this.address, range);
  }

  attached<T>(work: () => T): T {
    host.call(this.attach, this.address);
    try {
      return work();
    } finally {
      host.call(this.attach, 0);
    }
  }

  stop(): void {
    host.call(functionOf(this.library, "stop"), this.address);
  }
}

/** Each thread's tasks, as [index, out of how many]. Long tasks come first. */
function splitWork(threads: number): [number, number][][] {
  if (threads === 1) return [[[0, 1]]];
  return Array.from({ length: threads }, (_, thread) => {
    let done = Math.floor((SLICES * thread) / threads);
    const end = Math.floor((SLICES * (thread + 1)) / threads);
    const least = Math.max((end - done) >> 6, 1);
    const tasks: [number, number][] = [];
    while (done < end) {
      const wanted = Math.min(
        Math.max(least, (end - done) >> 1),
        end - done,
        done & -done || SLICES,
      );
      const size = 1 << (31 - Math.clz32(wanted));
      tasks.push([done / size, SLICES / size]);
      done += size;
    }
    return tasks;
  });
}
