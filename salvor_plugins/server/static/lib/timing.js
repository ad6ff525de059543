// Waiting and repeating, for as long as a view lasts and somebody can see it.

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function whenVisible() {
  while (document.hidden) {
    await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/** A slow task rests longer, so that a large run leaves time for the user and for the server. */
async function runThenRest(task, ms) {
  const began = performance.now();
  await task();
  await sleep(Math.max(ms, 3 * (performance.now() - began)));
}

/** Returns a function that asks for `task` to run. Runs never overlap, and are `ms` apart. */
export function paced(ms, signal, task) {
  let wanted = false;
  let busy = false;
  return async () => {
    wanted = true;
    if (busy) return;
    busy = true;
    try {
      while (wanted && !signal.aborted) {
        wanted = false;
        await runThenRest(task, ms);
      }
    } finally {
      busy = false;
    }
  };
}

export async function every(ms, signal, task) {
  while (!signal.aborted) {
    await runThenRest(task, ms);
    await whenVisible();
  }
}
