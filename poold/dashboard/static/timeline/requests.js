// This router's last requests, each with where its time went.

import { read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { clock, duration, facts, number, sum } from "../core/format.js";
import { badge, empty, loaded, meter, table } from "../ui/widgets.js";

const CLIENT_LEFT = 499;
const PHASES = [
  ["queue_s", "Queue", "warn"],
  ["wake_s", "Wake", "asleep"],
  ["first_token_s", "First token", "rising"],
  ["generation_s", "Generation", "awake"],
];
const HEADINGS = ["Ended", "Model", "Where the time went", ...PHASES.map(([, title]) => `#${title}`), "#Tokens"];

function row(request) {
  const { status } = request;
  const total = sum(PHASES, ([name]) => request[name]);
  const failure =
    status === CLIENT_LEFT ? badge("client left", "off") : status >= 400 && badge(facts(status, request.error), "bad");
  const shares = PHASES.map(([name, , tone]) => [request[name] / total, tone]);
  return [
    request.number,
    h("time", {}, clock(request.ended)),
    [request.model ?? "none", " ", failure, h("small", {}, facts(request.key, request.worker_id))],
    [meter(`${duration(total)} in all`, shares), h("small", {}, duration(total))],
    ...PHASES.map(([name]) => (request[name] < 0.0005 ? "–" : duration(request[name]))),
    `${number(request.prompt_tokens)} + ${number(request.completion_tokens)}`,
  ];
}

export function requestsView(model, limit) {
  const element = h("div.stack.requests");
  const feed = new Feed(() => read("requests", { model, limit }));
  const legend = () => PHASES.map(([, title, tone]) => h("span.chip", { class: tone }, title));
  const draw = ({ requests }) =>
    requests.length
      ? [h("div.row", {}, legend()), table(HEADINGS, requests.map(row))]
      : empty("This router has served no request lately.");
  return { element, update: () => patch(element, loaded(feed, draw)) };
}
