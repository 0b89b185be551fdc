// The first page: the pool at a glance.

import { addModel } from "./add-model.js";
import { h, patch } from "./dom.js";
import { eventList } from "./events.js";
import { duration, gib, number, plural, sum } from "./format.js";
import { host, legend } from "./hosts.js";
import { stateOfModel } from "./levels.js";
import { modelList } from "./models.js";
import { binsOf, mean, plot } from "./plots.js";
import { instances, pool } from "./pool.js";
import { button, card, empty } from "./widgets.js";

const MODELS_SHOWN = 100;
const HOSTS_SHOWN = 50;
const EVENTS_SHOWN = 30;
const RECENT_S = 30;

export function overviewPage() {
  const search = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter models and hosts",
    oninput: update,
  });
  const [figures, hosts, models, events] = [h("div.tiles"), h("div"), h("div"), h("div.feed", { tabindex: 0 })];

  function update() {
    const wanted = (name) => name.toLowerCase().includes(search.value.toLowerCase());
    const matching = pool.models.filter(
      (each) => wanted(each.alias) || each.instances.some((at) => wanted(at.worker_id)),
    );
    const hosting = new Set(matching.flatMap((model) => model.instances.map((each) => each.worker_id)));
    const workers = pool.workers.filter((each) => wanted(each.worker_id) || hosting.has(each.worker_id));
    const none = (text) => (search.value ? "Nothing matches the filter." : text);
    patch(figures, tiles());
    patch(
      hosts,
      capped(workers, HOSTS_SHOWN, (some) => some.map(host), none("No worker has joined yet.")),
    );
    patch(models, capped(matching, MODELS_SHOWN, modelList, none("There are no models yet. Add one.")));
    patch(events, eventList(pool.events.slice(0, EVENTS_SHOWN)));
  }

  const add = button("Add model", addModel, { class: "primary" });
  const element = h(
    "div.overview",
    {},
    figures,
    h("div.stack", {}, card("GPUs", legend(), hosts), card("Models", [search, add], models)),
    card("Recent events", h("a", { href: "#events" }, "All"), events),
  );
  return { element, update };
}

function capped(items, most, draw, whenNone) {
  if (!items.length) return empty(whenNone);
  return [draw(items.slice(0, most)), items.length > most && empty(`${items.length - most} more. Use the filter.`)];
}

function tiles() {
  const tile = (label, value, detail, picture) =>
    h(
      "section.card.tile",
      { "aria-label": label },
      h("small", {}, label),
      h("div.row.apart", {}, h("b", {}, value), picture),
      h("small", {}, detail),
    );
  const counted = (tone) => pool.models.filter((model) => stateOfModel(model).tone === tone).length;
  const points = [...pool.history.models.values()].flat();
  const recent = points.filter((point) => point.time > pool.history.now - RECENT_S);
  const bins = binsOf(points);
  const states = { asleep: "asleep", warn: "pending", bad: "failed" };
  const others = Object.entries(states).filter(([tone]) => counted(tone));
  const { needed, present } = memory();
  const [running, queued] = ["inflight_requests", "queued_requests"].map((name) =>
    sum(instances(), (each) => each[name]),
  );
  return [
    tile(
      "Models awake",
      `${counted("awake")} of ${pool.models.length}`,
      others.map(([tone, word]) => `${counted(tone)} ${word}`).join(" · ") || "none asleep",
    ),
    tile("Memory if all were awake", gib(needed), `on ${gib(present)} in ${plural(living().length, "host")}`),
    tile(
      "Requests a second",
      number(sum(recent, (point) => point.requests) / RECENT_S, 1),
      `${running} running · ${queued} queued · ${sum(recent, (point) => point.failed)} failed`,
      plot("requests", bins).svg,
    ),
    tile(
      "First token",
      duration(mean(recent, "ttft_s")),
      `mean of ${RECENT_S} s, wakes included`,
      plot("ttft", bins).svg,
    ),
  ];
}

const living = () => pool.workers.filter((worker) => worker.status !== "INACTIVE");

function memory() {
  const sizes = new Map(
    living().flatMap((at) => at.gpu_info.map((gpu) => [`${at.worker_id} ${gpu.index}`, gpu.total_bytes])),
  );
  const share = ({ worker_id: id, allocation }) =>
    allocation.fraction * sum(allocation.devices, (index) => sizes.get(`${id} ${index}`) ?? 0);
  // A model that is moving counts once.
  const replaced = new Set(instances().map((each) => each.replaces));
  const staying = instances().filter((each) => !replaced.has(each.id));
  return { needed: sum(staying, share), present: sum([...sizes.values()], (size) => size) };
}
