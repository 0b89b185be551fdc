// The pool as last seen. Its changes are polled while the tab is visible, and every poll tells the watchers.

import { own, read } from "./api.js";
import { forgetRole, learnRole, may, me, startOver } from "./roles.js";

// A large pool has more changes for each poll to gather, so it is asked less often.
const pollMs = () => 1000 * (may("viewer") ? Math.min(1 + Math.floor(pool.models.length / 200), 3) : 5);
const TIMEOUT_S = 5;
const EVENTS_KEPT = 30;

export const pool = {
  /** @type {number | null} The manager's clock. It is null until the first answer. */
  now: null,
  /** @type {WorkerView[]} */
  workers: [],
  /** @type {ModelSummary[]} */
  models: [],
  /** The entries of /v1/models, which are all that a member or a lead sees of the pool. */
  cards: [],
  /** @type {PoolEvent[]} The newest first. */
  events: [],
  /** @type {Map<string, string>} Why each of these workers does not answer. */
  unreachable: new Map(),
  /** The model whose figures should be the freshest. */
  watched: null,
  error: null,
};

const [workers, models] = [new Map(), new Map()];
const watchers = new Set();
let residents = new Map();
let cursor = "";
let timer;
let polling = Promise.resolve();
let isDrawDue = false;

/** @type {(alias: string) => ModelSummary | undefined} */
export const modelNamed = (alias) => models.get(alias);

/** @type {(id: string) => WorkerView | undefined} */
export const workerNamed = (id) => workers.get(id);

export const instances = () => pool.models.flatMap((model) => model.instances);

/** @type {(workerId: string, index: number) => Instance[]} */
export const residentsOf = (workerId, index) =>
  (residents.get(workerId) ?? []).filter((each) => each.devices.includes(index));

/** A text that changes whenever something has changed on which a placement depends. */
export const layout = () =>
  JSON.stringify([
    pool.workers.map((each) => [each.worker_id, each.status, each.lent_gpus, each.gpu_info.length]),
    pool.models.map((each) => [each.version, each.status, each.instances.map(({ id, activity }) => id + activity)]),
  ]);

/**
 * Returns the function that ends the watch.
 * @type {(watcher: () => void) => () => void}
 */
export function watch(watcher) {
  watchers.add(watcher);
  return () => watchers.delete(watcher);
}

export function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  queueMicrotask(() => {
    isDrawDue = false;
    for (const watcher of watchers) watcher();
  });
}

/** Resolves once the pool is newer than this call. Polls run one at a time, since each builds on the last. */
export function refresh() {
  polling = polling.then(poll);
  return polling;
}

/**
 * Resolves with the first truthy value of `outcome`.
 * @type {<Found>(outcome: () => Found) => Promise<Found>}
 */
export async function until(outcome) {
  await refresh();
  return new Promise((resolve) => {
    const stop = watch(() => {
      const found = outcome();
      if (!found) return;
      stop();
      resolve(found);
    });
    redraw();
  });
}

async function poll() {
  clearTimeout(timer);
  try {
    await learnRole();
    if (may("viewer")) apply(await read("pool", { cursor, watched: pool.watched }, TIMEOUT_S));
    else Object.assign(pool, { cards: (await own("GET", "models")).data, now: Date.now() / 1000, error: null });
  } catch (error) {
    if (error.status === 404) error.message = "The manager runs an older poold than this router. Upgrade it.";
    // The session has ended, or the person's role has changed.
    if (me.isPerson && [401, 403].includes(error.status)) return startOver();
    if (error.status === 401) forgetRole();
    pool.error = error;
  }
  if (pool.error?.status !== 401 && !document.hidden) timer = setTimeout(refresh, pollMs());
  redraw();
}

function apply(update) {
  for (const [alias, model] of Object.entries(update.models)) {
    for (const instance of model?.instances ?? []) instance.model = alias;
  }
  pool.workers = merged(workers, update.workers, update.whole) ?? pool.workers;
  pool.models = merged(models, update.models, update.whole) ?? pool.models;
  pool.events = [...update.events.reverse(), ...(update.whole ? [] : pool.events)].slice(0, EVENTS_KEPT);
  Object.assign(pool, { now: update.now, unreachable: new Map(Object.entries(update.unreachable)), error: null });
  residents = Map.groupBy(instances(), (each) => each.worker_id);
  cursor = update.cursor;
}

const byName = new Intl.Collator("en", { numeric: true }).compare;

/** Returns the rows in the order of their names, or null if none has changed. */
function merged(rows, changes, isWhole) {
  if (isWhole) rows.clear();
  else if (!Object.keys(changes).length) return null;
  for (const [name, row] of Object.entries(changes)) {
    if (row) rows.set(name, row);
    else rows.delete(name);
  }
  return [...rows.keys()].sort(byName).map((name) => rows.get(name));
}
