// The pool's past requests, each with where its time went and why it waited.

import { read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { duration, facts, moment, number } from "../core/format.js";
import { redraw } from "../core/pool.js";
import { badge, empty, field, loaded, meter, Pager, table } from "../ui/widgets.js";

const CLIENT_LEFT = 499;
const MOST_SHOWN = 1000;
const PHASES = [
  ["queue_s", "Queue", "warn"],
  ["wake_s", "Wake", "asleep"],
  ["pause_s", "Pause", "waits"],
  ["first_token_s", "First token", "rising"],
  ["generation_s", "Generation", "awake"],
];
const HEADINGS = ["Ended", "Model", "Where the time went", ...PHASES.map(([, title]) => `#${title}`), "#Tokens"];
/** @type {Record<string, [label: string, props: Props]>} */
const FILTERS = {
  since: ["Ended after", { type: "datetime-local", step: 1 }],
  until: ["Ended before", { type: "datetime-local", step: 1 }],
  model: ["For the model", { spellcheck: "false" }],
  key: ["With the key", { spellcheck: "false" }],
  status: ["With the status", { type: "number", min: 100, max: 599 }],
  id: ["Request id", { spellcheck: "false" }],
  min_duration_s: ["Seconds at least", { type: "number", min: 0, step: "any" }],
};

function row(request) {
  const { status, duration_s: total } = request;
  const failure =
    status === CLIENT_LEFT ? badge("client left", "off") : status >= 400 && badge(facts(status, request.error), "bad");
  const shares = PHASES.map(([name, , tone]) => [request[name] / total, tone]);
  const origin = facts(request.key, request.worker_id, request.is_background && "background");
  return [
    request.number,
    [h("time", {}, moment(request.ended)), h("small.code", {}, request.id)],
    [request.model ?? "none", " ", failure, h("small", {}, origin)],
    [meter(`${duration(total)} in all`, shares), h("small", {}, facts(duration(total), request.why))],
    ...PHASES.map(([name]) => (request[name] < 0.0005 ? "–" : duration(request[name]))),
    `${number(request.prompt_tokens)} + ${number(request.completion_tokens)}`,
  ];
}

function wantedIn(input) {
  if (!input.value || !input.validity.valid) return null;
  return input.type === "datetime-local" ? new Date(input.value).getTime() / 1000 : input.value.trim();
}

/** `until()` may give a time that was picked elsewhere on the page. */
export function requestsView(model, step, { isSearchable = false, until = () => null } = {}) {
  const filters = Object.entries(isSearchable ? FILTERS : {}).map(([name, [label, props]]) => {
    return { name, label, input: h("input", { ...props, onchange: redraw }) };
  });
  const [list, pager] = [h("div.stack.requests"), new Pager(step, "requests")];
  const given = () => filters.map(({ name, input }) => [name, wantedIn(input)]).filter(([, value]) => value);
  const feed = new Feed((query) => read("requests", query), {
    // A search may read much, and its result seldom changes.
    everyS: () => (given().length ? 15 : 2),
    subject: () => ({
      model,
      until: until(),
      ...Object.fromEntries(given()),
      limit: Math.min(pager.limit + 1, MOST_SHOWN),
    }),
  });

  function draw({ requests }) {
    if (!requests.length) return empty(given().length || until() ? "No request matches." : "No request is kept.");
    const legend = PHASES.map(([, title, tone]) => h("span.chip", { class: tone }, title));
    return [h("div.row", {}, legend), table(HEADINGS, pager.of(requests).map(row)), pager.more(requests.length, false)];
  }

  const fields = filters.map(({ label, input }) => field(label, input));
  const element = h("div.stack", {}, isSearchable && h("div.fields.short", {}, fields), list);
  return { element, update: () => patch(list, loaded(feed, draw)) };
}
