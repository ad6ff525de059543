// Waiting and repeating, for as long as a view lasts and somebody can see it.

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export async function whenVisible() {
  while (document.hidden) {
    await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Returns a function that asks for `task` to run. Runs never overlap, and are spaced by `ms` or by
 * three times their own duration, so a slow server or a large run leaves time for the user.
 */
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
        const began = performance.now();
        await task();
        await sleep(Math.max(ms, 3 * (performance.now() - began)));
      }
    } finally {
      busy = false;
    }
  };
}

export async function every(ms, signal, task) {
  while (!signal.aborted) {
    await task();
    await sleep(ms);
    await whenVisible();
  }
}
