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
  // After an outage another manager may lead, whose events have numbers of their own.
  const known = pool.error ? [] : pool.events;
  let news;
  try {
    const [view, history] = await Promise.all([read("overview", { after: known[0]?.number ?? 0 }), read("history")]);
    news = {
      ...view,
      events: [...view.events.reverse(), ...known].slice(0, EVENTS_KEPT),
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

export const instances = () => pool.models.flatMap((model) => model.instances);
