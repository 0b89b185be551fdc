// The first page: the pool at a glance.

import { h, patch } from "../core/dom.js";
import { duration, facts, gib, matcher, number, plural, sum } from "../core/format.js";
import { instances, pool } from "../core/pool.js";
import { trafficOf } from "../core/traffic.js";
import { host, legend } from "../hosts/host.js";
import { addModel } from "../models/add.js";
import { modelList } from "../models/list.js";
import { eventList } from "../ui/event-list.js";
import { stateOfModel } from "../ui/levels.js";
import { binsOf, mean, plot } from "../ui/plots.js";
import { button, card, empty, Pager, searchBox } from "../ui/widgets.js";

const RECENT_S = 30;
const MOST_PLOTTED = 1000;

export function overviewPage() {
  const search = searchBox("Filter models and hosts");
  const [figures, hosts, models] = [h("div.tiles"), h("div"), h("div")];
  const events = h("div.feed", { role: "group", "aria-label": "Event list", tabindex: 0 });
  const [hostPager, modelPager] = [new Pager(4, "hosts"), new Pager(50, "models")];
  let plotted = [];
  const traffic = trafficOf(() => plotted);

  function update() {
    const found = filtered(search.value.trim());
    const none = (text) => empty(search.value.trim() ? "Nothing matches the filter." : text);
    const shown = modelPager.of(found.models);
    plotted = shown.slice(0, MOST_PLOTTED).map((each) => each.alias);
    patch(figures, tiles(traffic()));
    patch(
      hosts,
      found.workers.length ? hostPager.of(found.workers).map(host) : none("No worker has joined yet."),
      hostPager.more(found.workers.length),
    );
    patch(
      models,
      shown.length ? modelList(shown, traffic()) : none("There are no models yet. Add one."),
      modelPager.more(found.models.length),
    );
    patch(events, eventList(pool.events));
  }

  const add = button("Add model", addModel, { class: "primary", needs: "admin" });
  const element = h(
    "div.overview",
    {},
    figures,
    card("Models", [search, add], models),
    h(
      "div.stack",
      {},
      card("GPUs", legend(), hosts),
      card("Recent events", h("a", { href: "#events" }, "All events"), events),
    ),
  );
  return { element, update };
}

/** Names of models come first. The start of a host's name, or a state, counts only if no model has such a name. */
function filtered(filter) {
  if (!filter) return pool;
  const [matches, text] = [matcher(filter), filter.toLowerCase()];
  const named = pool.models.filter((each) => [each.alias, ...each.other_names].some(matches));
  const isMeant = (id) => id.toLowerCase() === text || (!named.length && id.toLowerCase().startsWith(text));
  const isInState = (model) => !named.length && stateOfModel(model).group === text;
  const chosen = new Set([...named, ...pool.models.filter(isInState)]);
  const hosting = new Set([...chosen].flatMap((model) => model.instances.map((each) => each.worker_id)));
  const isLost = (id) => text === "unreachable" && pool.unreachable.has(id);
  return {
    models: pool.models.filter((each) => chosen.has(each) || each.instances.some((at) => isMeant(at.worker_id))),
    workers: pool.workers.filter(({ worker_id: id }) => isMeant(id) || hosting.has(id) || isLost(id)),
  };
}

function tiles(traffic) {
  const tile = (label, value, detail, picture) =>
    h(
      "section.card.tile",
      { "aria-label": label },
      h("small", {}, label),
      h("div.row.apart", {}, h("b", {}, value), picture),
      h("small", {}, detail),
    );
  const groups = Map.groupBy(pool.models, (model) => stateOfModel(model).group);
  const others = [...groups].filter(([group]) => group !== "awake").sort();
  const recent = traffic.total.filter((point) => point.time > traffic.now - RECENT_S);
  const bins = binsOf(traffic, traffic.total);
  const living = pool.workers.filter((each) => each.status !== "INACTIVE" && !pool.unreachable.has(each.worker_id));
  const { needed, present } = memory(living);
  const lost = pool.workers.length - living.length;
  const [running, queued] = ["running", "queued"].map((name) => sum(instances(), (each) => each[name]));
  const failed = sum(recent, (point) => point.failed);
  return [
    tile(
      "Models awake",
      `${groups.get("awake")?.length ?? 0} of ${pool.models.length}`,
      facts(others.map(([group, members]) => counted(members.length, group))) ||
        (groups.size ? "all awake" : "no models"),
    ),
    tile(
      "Memory if all were awake",
      gib(needed),
      facts(`on ${gib(present)} in ${plural(living.length, "host")}`, lost && counted(lost, "unreachable")),
    ),
    tile(
      "Requests a second",
      number(sum(recent, (point) => point.requests) / RECENT_S, 1),
      facts(counted(running, "running"), counted(queued, "queued"), counted(failed, "failed")),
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

/** The space does not break, so that a count stays beside its word. */
const counted = (count, word) => `${count}\u00a0${word}`;

function memory(workers) {
  const sizes = new Map(
    workers.flatMap((at) => at.gpu_info.map((gpu) => [`${at.worker_id} ${gpu.index}`, gpu.total_bytes])),
  );
  const share = ({ worker_id: id, fraction, devices }) =>
    fraction * sum(devices, (index) => sizes.get(`${id} ${index}`) ?? 0);
  // A model that is moving counts once.
  const replaced = new Set(instances().map((each) => each.replaces));
  const staying = instances().filter((each) => !replaced.has(each.id));
  return { needed: sum(staying, share), present: sum([...sizes.values()], (bytes) => bytes) };
}
