// What the pool did, and why.

import { h, patch } from "./dom.js";
import { clock } from "./format.js";
import { pool } from "./pool.js";
import { card, empty, tick } from "./widgets.js";

const TONES = new Map(
  Object.entries({
    awake: ["started", "woke", "worker_joined"],
    asleep: ["slept", "evicted"],
    warn: ["pending", "still_pending", "cache_full", "device_changed"],
    bad: ["crashed", "crash_loop", "start_failed", "worker_lost"],
  }).flatMap(([tone, kinds]) => kinds.map((kind) => [kind, tone])),
);

export function eventList(events) {
  const item = ({ number, time, kind, message }) => {
    const when = h("time", { title: new Date(time * 1000).toString() }, clock(time));
    return h("li", { key: number, class: TONES.get(kind) ?? "off" }, when, h("span", {}, message));
  };
  return events.length ? h("ol.events", {}, events.map(item)) : empty("No events.");
}

export function eventsPage() {
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter events", oninput: update });
  const onlyTrouble = h("input", { type: "checkbox", onchange: update });
  const list = h("div");
  function update() {
    const matches = ({ kind, message }) =>
      `${kind} ${message}`.toLowerCase().includes(search.value.toLowerCase()) &&
      (!onlyTrouble.checked || ["warn", "bad"].includes(TONES.get(kind)));
    patch(list, eventList(pool.events.filter(matches)));
  }
  return { element: card("Events", [tick("Only trouble", onlyTrouble), search], list), update };
}
