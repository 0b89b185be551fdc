// The last minutes of this router's traffic, for the pool as a whole and for the models on the page.

import { admin } from "./api.js";
import { Feed } from "./feed.js";

const NONE = { now: 0, step_s: 2, window_s: 300, total: [], models: new Map() };

/** Returns a function that gives the traffic so far. */
export function trafficOf(aliases) {
  const feed = new Feed(load, { subject: aliases });
  return () => feed.data ?? NONE;
}

async function load(models, previous) {
  const known = previous ?? NONE;
  const after = known.total.at(-1)?.time ?? 0;
  const fresh = await admin("POST", "traffic", { models, after }, AbortSignal.timeout(15_000));
  const joined = (old = [], more = []) => [...old.filter(({ time }) => time > fresh.now - fresh.window_s), ...more];
  const news = new Map(Object.entries(fresh.models));
  return {
    ...fresh,
    total: joined(known.total, fresh.total),
    models: new Map(models.map((alias) => [alias, joined(known.models.get(alias), news.get(alias))])),
  };
}
