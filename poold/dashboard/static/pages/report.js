// What each model and GPU did over a time, who waited and why, and what to change.

import { read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { cost, duration, moment, number, placeName } from "../core/format.js";
import { pool } from "../core/pool.js";
import { card, choice, empty, kept, loaded, meter, table, warnings } from "../ui/widgets.js";

const PERIODS = { "Last 7 days": 7, "Last day": 1, "Last 30 days": 30, "Last year": 365 };
const USE = ["Awake and busy", "#Awake GPU hours", "#Busy GPU hours", "#Requests", "#Failed", "#Waited"];

const hours = (value) => number(value, value < 10 ? 3 : 1);

/** The cells under `USE`. The bars of one table share a scale. */
function useOf(figures, all) {
  const { awake_gpu_hours: awake, busy_gpu_hours: busy } = figures;
  const most = all.reduce((found, each) => Math.max(found, each.awake_gpu_hours), 0);
  const shares = [
    [busy / most, "awake"],
    [(awake - busy) / most, "off"],
  ];
  return [
    meter(`busy for ${hours(busy)} of ${hours(awake)} hours`, shares),
    hours(awake),
    hours(busy),
    number(figures.requests),
    number(figures.failed),
    figures.wait_s ? duration(figures.wait_s) : "–",
  ];
}

const section = (title, headings, rows) => rows.length > 0 && card(title, [], table(headings, rows));

function draw({ models, gpus, teams, advice, warnings: doubts }) {
  const modelRows = models.map((each) => [each.model, each.model, ...useOf(each, models), cost(each.cost)]);
  const gpuRows = gpus.map((each) => {
    const name = placeName(each.worker_id, [each.index]);
    return [name, [name, h("small", {}, each.models.join(", "))], ...useOf(each, gpus)];
  });
  const waitRows = models.flatMap(({ model, waits }) =>
    waits.map((each) => [
      `${model} ${each.why}`,
      model,
      each.why,
      number(each.requests),
      duration(each.wait_s),
      duration(each.wait_s / each.requests),
    ]),
  );
  const teamRows = teams.map((each) => [each.team, each.team ?? "(no team)", number(each.requests), cost(each.cost)]);
  const pieces = advice.map((each) =>
    h("div", { key: each.message }, h("b", {}, each.message), ` ${each.evidence}`, h("p.code", {}, each.command)),
  );
  return [
    warnings(doubts),
    section("Models", ["Model", ...USE, "#Cost"], modelRows),
    section("GPUs", ["GPU", ...USE], gpuRows),
    section("Waits", ["Model", "Cause", "#Requests", "#Waited", "#Mean"], waitRows),
    section("Teams", ["Team", "#Requests", "#Cost"], teamRows),
    card("Advice", [], pieces.length ? h("div.stack", {}, pieces) : empty("There is no advice.")),
  ];
}

export function reportPage() {
  const [period, range, body] = [kept(choice("Period", PERIODS)), h("p.muted"), h("div.stack")];
  const feed = new Feed((days) => read("report", { since: pool.now - days * 86400 }, 60), {
    everyS: 30,
    subject: () => Number(period.value),
  });

  function update() {
    patch(range, feed.data && `From ${moment(feed.data.since)} to ${moment(feed.data.until)}`);
    patch(body, loaded(feed, draw));
  }

  return { element: h("div.stack", {}, card("Report", period, range), body), update };
}
