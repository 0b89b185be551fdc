// The pool as last seen. It is polled while the tab is visible, and every poll tells the watchers.

import { read } from "./api.js";

const POLL_MS = 1000;
const EVENTS_KEPT = 1000;

export const pool = {
  /** The manager's clock. It is null until the first answer. */
  now: null,
  workers: [],
  models: [],
  /** The newest first. */
  events: [],
  history: { now: 0, step_s: 2, window_s: 300, models: new Map() },
  error: null,
};

const watchers = new Set();
let timer;
let latest = 0;

/** Returns the function that ends the watch. */
export function watch(watcher) {
  watchers.add(watcher);
  return () => watchers.delete(watcher);
}

export const redraw = () => watchers.forEach((watcher) => watcher());

export async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const began = performance.now();
  const known = pool.events;
  const after = known.length ? known[0].number - 1 : 0;
  let news;
  try {
    const [view, history] = await Promise.all([read("overview", { after }), read("history")]);
    news = {
      ...view,
      events: joined(known, view.events),
      history: { ...history, models: new Map(Object.entries(history.models)) },
      error: null,
    };
  } catch (error) {
    news = { error };
  }
  if (turn !== latest) return;
  Object.assign(pool, news);
  if (pool.error?.status !== 401 && !document.hidden) {
    // A pool that is slow to describe is asked less often.
    timer = setTimeout(refresh, Math.min(Math.max(POLL_MS, 4 * (performance.now() - began)), 10 * POLL_MS));
  }
  redraw();
}

/**
 * The newest known event is asked for again. If it does not come back, another manager leads, whose events have
 * numbers of their own, and the list starts afresh.
 */
function joined(known, fresh) {
  if (known.length && fresh[0]?.time !== known[0].time) return [];
  return [...fresh.reverse(), ...known.slice(1)].slice(0, EVENTS_KEPT);
}

export const instances = () => pool.models.flatMap((model) => model.instances);
