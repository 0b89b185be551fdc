// Events as a list.

import { h } from "../core/dom.js";
import { clock, moment } from "../core/format.js";
import { pool } from "../core/pool.js";
import { fitted } from "./fitting.js";
import { empty } from "./widgets.js";

const TONES = new Map(
  Object.entries({
    awake: ["started", "woke", "worker_joined", "service_recovered", "target_restored"],
    asleep: ["slept", "evicted"],
    warn: ["pending", "still_pending", "cache_full", "device_changed", "budget_low", "target_skipped", "canary_failed"],
    bad: ["crashed", "crash_loop", "start_failed", "service_failing", "worker_lost", "rolled_back", "budget_spent"],
  }).flatMap(([tone, kinds]) => kinds.map((kind) => [kind, tone])),
);

/**
 * Without `dates`, today's events have only their time.
 * @type {(events: PoolEvent[], options?: { dates?: boolean, none?: string }) => Content}
 */
export function eventList(events, { dates = false, none = "No events yet." } = {}) {
  const today = moment(pool.now).slice(0, 10);
  const item = ({ number, time, kind, message }) => {
    const when = dates || !moment(time).startsWith(today) ? moment(time) : clock(time);
    return h(
      "li",
      { key: number, class: TONES.get(kind) ?? "off" },
      h("time", {}, when),
      fitted(h("span", {}, message)),
    );
  };
  return events.length ? h("ol.events", {}, events.map(item)) : empty(none);
}
