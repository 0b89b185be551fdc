// What each GPU did over the last hour or day, and why, and where requests spent their time.

import { read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { clock, duration, facts, moment, placeName } from "../core/format.js";
import { pool, redraw } from "../core/pool.js";
import { ladder } from "../ui/levels.js";
import { button, card, choice, empty, loaded, note, Pager, setOptions, table } from "../ui/widgets.js";
import { laneLegend, lanes, stateOfPeriod } from "./lanes.js";
import { requestsView } from "./requests.js";

const WINDOWS = { "Last hour": 3600, "Last 10 minutes": 600, "Last day": 86400 };
const MOST_GPUS_AT_ONCE = 32;
// A period's reason may arrive a little after its end.
const OVERLAP_S = 10;
const HINT = "Point at a lane to see the reason. Click or tap to list the changes and requests up to that time.";

async function load(query, previous) {
  const since = previous && Math.min(pool.now - previous.now + OVERLAP_S, query.window_s);
  const fresh = await read("timeline", { ...query, window_s: since ?? query.window_s });
  const kept = previous?.periods.filter((each) => each.ended > fresh.now - query.window_s) ?? [];
  const periods = [...new Map([...kept, ...fresh.periods].map((each) => [each.id, each])).values()];
  return { ...fresh, complete_since: fresh.complete_since ?? previous?.complete_since, periods };
}

export function timelinePage(model) {
  const [period, host] = [choice("Period", WINDOWS), choice("Host", {})];
  const [picture, changes, readout] = [h("div.lanes"), h("div.stack"), h("p.readout.muted", {}, HINT)];
  const pager = new Pager(25, "changes");
  const requests = requestsView(model, 25, { isSearchable: true, until: () => picked });
  const feed = new Feed(load, { subject: () => ({ window_s: Number(period.value), worker_id: host.value, model }) });
  let [span, picked] = [null, null];

  function pointed(event) {
    const lane = event.target.closest("svg");
    if (!lane) return null;
    const { left, width } = lane.getBoundingClientRect();
    return { ...lane.dataset, time: span.from + ((event.clientX - left) / width) * (span.to - span.from) };
  }

  function tell(event) {
    const at = pointed(event);
    const isAt = (each) =>
      each.model === at.model && each.worker_id === at.worker && String(each.devices[0] ?? "") === (at.device ?? "");
    const found =
      at && feed.data.periods.find((each) => isAt(each) && each.began <= at.time && (each.ended ?? Infinity) > at.time);
    patch(
      readout,
      found ? facts(clock(found.began), found.model, stateOfPeriod(found).word, lasted(found), found.reason) : HINT,
    );
  }

  picture.onpointermove = tell;
  picture.onclick = (event) => {
    // A finger does not hover.
    tell(event);
    picked = pointed(event)?.time ?? picked;
    redraw();
  };

  function drawPicture({ now, periods, complete_since: cutAt }) {
    const first = periods.reduce((least, each) => Math.min(least, each.began), now - 60);
    span = { from: Math.max(now - Number(period.value), first, cutAt ?? 0), to: now };
    const gpus = gpusOf(
      periods,
      model ? [] : pool.workers.filter((each) => !host.value || each.worker_id === host.value),
    );
    return [
      cutAt > now - Number(period.value) &&
        note(`There are too many changes, so those before ${moment(cutAt)} are left out.`, "warn"),
      gpus.length ? lanes(gpus, periods, span) : empty("Nothing ran in this period."),
    ];
  }

  function drawChanges({ periods }) {
    const listed = periods.filter((each) => each.began <= (picked ?? Infinity)).sort((a, b) => b.id - a.id);
    const showAll = () => {
      picked = null;
      redraw();
    };
    const rows = pager
      .of(listed)
      .map((each) => [
        each.id,
        [h("time", {}, moment(each.began)), h("small", {}, lasted(each))],
        [each.model, h("small", {}, placeName(each.worker_id, each.devices))],
        [ladder(stateOfPeriod(each)), each.is_awaited && h("small", {}, "requests wait")],
        each.reason || "–",
      ]);
    return [
      picked && h("p.row", { key: "picked" }, `Up to ${moment(picked)}`, button("Show the latest", showAll)),
      rows.length ? table(["Since", "Model", "State", "Reason"], rows) : empty("No changes in this period."),
      pager.more(listed.length),
    ];
  }

  function update() {
    const ids = pool.workers.map((each) => each.worker_id);
    const fitsAtOnce = model || pool.workers.flatMap((each) => each.gpu_info).length <= MOST_GPUS_AT_ONCE;
    setOptions(host, fitsAtOnce ? ["", ...ids] : ids, host.value, "All hosts");
    patch(picture, loaded(feed, drawPicture));
    patch(changes, loaded(feed, drawChanges));
    requests.update();
  }

  const element = h(
    "div.stack",
    {},
    card(model ? `Timeline of ${model}` : "Timeline", [host, period], h("div.row", {}, laneLegend()), readout, picture),
    card("Recent requests", [], requests.element),
    card("Changes", [], changes),
  );
  return { element, update };
}

const lasted = ({ began, ended }) => (ended ? `for ${duration(ended - began)}` : "until now");

/** The GPUs of these workers, and any other that a period was on. */
function gpusOf(periods, workers) {
  const gpus = new Map();
  const add = (workerId, index) => gpus.set(`${workerId} ${index}`, { workerId, index });
  for (const worker of workers) for (const { index } of worker.gpu_info) add(worker.worker_id, index);
  for (const { worker_id: id, devices } of periods)
    for (const index of devices.length ? devices : [null]) add(id, index);
  return [...gpus.keys()].sort((a, b) => a.localeCompare(b, "en", { numeric: true })).map((name) => gpus.get(name));
}
