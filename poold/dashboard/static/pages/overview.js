// The first page: the pool at a glance.

import { h, patch } from "../core/dom.js";
import { duration, facts, gib, matcher, number, plural, sum } from "../core/format.js";
import { instances, pool } from "../core/pool.js";
import { trafficOf } from "../core/traffic.js";
import { host, legend } from "../hosts/host.js";
import { inviteButton } from "../hosts/invite.js";
import { addModel } from "../models/add.js";
import { modelList } from "../models/list.js";
import { eventList } from "../ui/event-list.js";
import { replicasOf, stateOf, stateOfModel } from "../ui/levels.js";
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
      card("GPUs", inviteButton(), h("div.stack", {}, h("div.row", {}, legend()), hosts)),
      card("Recent events", h("a", { href: "#events" }, "All events"), events),
    ),
  );
  return { element, update };
}

/** Every word that the page or `poold status` has for the state of a model, or of one of its instances. */
const statesOfModel = (model) => [
  model.status,
  ...[stateOfModel(model), ...model.instances.map(stateOf)].flatMap(({ word, group }) => [word, group]),
];

const statesOfHost = ({ worker_id: id, status, lent_gpus: lent }) => [
  pool.unreachable.has(id) ? "unreachable" : status,
  ...(Object.keys(lent).length ? ["lent"] : []),
];

/**
 * Any part of a model's name counts, and a host's name or a state in full. Their starts count if no model is so named.
 * @param {string} filter
 */
function filtered(filter) {
  if (!filter) return pool;
  const [matches, text] = [matcher(filter), filter.toLowerCase().replace(/\s+/g, " ")];
  const named = pool.models.filter((each) => [each.alias, ...each.other_names].some(matches));
  const isMeant = (word) => word.toLowerCase() === text || (!named.length && word.toLowerCase().startsWith(text));
  const chosen = new Set([...named, ...pool.models.filter((each) => statesOfModel(each).some(isMeant))]);
  const hosts = pool.workers.filter((each) => [each.worker_id, ...statesOfHost(each)].some(isMeant));
  const meant = new Set(hosts.map((each) => each.worker_id));
  const hosting = new Set([...chosen].flatMap((model) => model.instances.map((each) => each.worker_id)));
  return {
    models: pool.models.filter((each) => chosen.has(each) || each.instances.some((at) => meant.has(at.worker_id))),
    workers: pool.workers.filter(({ worker_id: id }) => meant.has(id) || hosting.has(id)),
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
  const present = sum(living, (at) => sum(at.gpu_info, (each) => each.total_bytes));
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
      gib(sum(pool.models, bytesAwake)),
      facts(
        `on ${gib(present)} in ${plural(living.length, "host")}`,
        lost && counted(lost, "unreachable"),
        groups.has("stopped") && "without stopped models",
      ),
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

/** A model that has no instance yet counts with the replicas that it would get, and one that is moving counts once. */
function bytesAwake(model) {
  const staying = replicasOf(model).filter(({ id }) => !model.instances.some((each) => each.replaces === id));
  return model.status === "STOPPED" ? 0 : model.awake_bytes * Math.max(staying.length, model.min_replicas, 1);
}
