// Requests, tokens and cost over time, by team, key or model.

import { download, read, withQuery } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { cost, number, sum } from "../core/format.js";
import { action } from "../ui/action.js";
import { card, choice, empty, kept, loaded, meter, note, Pager, setOptions, table } from "../ui/widgets.js";
import { daysAgo, eachDay, periodChoice } from "./periods.js";
import { seriesTone, usageChart } from "./usage-chart.js";

// No team's name begins with a space.
const NO_TEAM = " (no team)";
const MEASURES = {
  tokens: { title: "Tokens", of: (row) => row.prompt_tokens + row.completion_tokens, show: number },
  requests: { title: "Requests", of: (row) => row.requests, show: number },
  cost: { title: "Cost", of: (row) => row.cost, show: cost },
};
const GROUPS = { team: "Team", key: "Key", model: "Model" };
// A large pool is asked less often, so that this page stays cheap for the daemon.
const ROWS_A_SECOND = 200;

/** Days that have ended do not change, except that the last of them may still get a router's late counts. */
async function load({ since = "", until }, previous) {
  const recent = daysAgo(1.001);
  if (previous && until < recent) return previous;
  const from = previous && recent > since ? recent : since;
  const { usage } = await read("usage", { since: from, until }, 120);
  for (const row of usage) row.team ??= NO_TEAM;
  return { rows: [...(previous?.rows.filter((row) => row.day < from) ?? []), ...usage], loaded: usage.length };
}

export function usagePage() {
  const period = periodChoice();
  const measure = kept(choice("Measure", { Tokens: "tokens", Requests: "requests", Cost: "cost" }));
  const grouping = kept(choice("Chart", { "By model": "model", "By key": "key", "By team": "team" }));
  const filters = Object.entries(GROUPS).map(([name, title]) => ({
    name,
    select: kept(choice(`Only the ${title.toLowerCase()}`, {})),
  }));
  const pagers = Object.fromEntries(["team", "key", "model", "day"].map((name) => [name, new Pager(12, `${name}s`)]));
  const [exporter, body] = [h("span"), h("div.stack.usage")];
  const isBackwards = () => period.days().until < period.days().since;
  const subject = () => (isBackwards() ? null : period.days());
  const feed = new Feed(load, { subject, everyS: () => Math.min(5 + (feed.data?.loaded ?? 0) / ROWS_A_SECOND, 60) });
  const chosen = () => Object.fromEntries(filters.map(({ name, select }) => [name, select.value]));
  let drawn;

  function draw({ rows: all }) {
    const rows = all.filter((row) => filters.every(({ name, select }) => !select.value || row[name] === select.value));
    if (!rows.length) return empty("No requests in this period.");
    const days = eachDay(period.days(), rows[0].day);
    const shown = MEASURES[measure.value];
    const section = (by, heading) => {
      const groups = groupsOf(rows, by, shown);
      const toneOf = by === grouping.value ? seriesTone : () => "off";
      return [
        totals(pagers[by].of(groups), heading, shown, sum(rows, shown.of), toneOf),
        pagers[by].more(groups.length),
      ];
    };
    const sections = Object.entries({ ...GROUPS, day: "Day" }).map(([by, heading]) =>
      h("div", {}, section(by, heading)),
    );
    return [usageChart(days, groupsOf(rows, grouping.value, shown), shown), sections];
  }

  function save() {
    const [{ since, until }, only] = [period.days(), chosen()];
    const team = only.team === NO_TEAM && { team: null, no_team: true };
    const name = ["usage", since && `from-${since}`, until && `to-${until}`].filter(Boolean).join("-");
    return download(withQuery("admin/usage", { since, until, ...only, ...team, format: "csv" }), `${name}.csv`);
  }

  function update() {
    patch(exporter, action("Export CSV", "", save, { "aria-label": null, needs: "lead" }));
    // A year of rows is too much to add up at every poll.
    const state = [
      feed.data,
      feed.error,
      isBackwards(),
      measure.value,
      grouping.value,
      ...Object.values(chosen()),
      ...Object.values(pagers).map((each) => each.limit),
    ];
    if (drawn?.every((each, place) => each === state[place])) return;
    drawn = state;
    for (const { name, select } of filters) {
      const names = new Set([select.value, ...(feed.data?.rows.map((row) => row[name]) ?? [])].filter(Boolean));
      setOptions(select, ["", ...[...names].sort()], select.value, `All ${name}s`);
    }
    patch(body, isBackwards() ? note("The last day lies before the first.", "warn") : loaded(feed, draw));
  }

  const controls = h("div.row.tight", {}, period.controls, measure, grouping, ...filters.map((each) => each.select));
  const tools = [h("small", {}, "Days are in UTC."), exporter];
  return { element: card("Usage", tools, h("div.stack", {}, controls, body)), update };
}

function groupsOf(rows, by, measure) {
  const groups = [...Map.groupBy(rows, (row) => row[by])].map(([name, own]) => ({
    name,
    rows: own,
    total: sum(own, measure.of),
  }));
  return groups.sort(by === "day" ? (a, b) => b.name.localeCompare(a.name) : (a, b) => b.total - a.total);
}

function totals(groups, heading, measure, all, toneOf) {
  const row = ({ name, rows, total }, rank) => [
    name,
    h("b", {}, name),
    meter(`${number((100 * total) / (all || 1))}%`, [[total / all, toneOf(rank)]]),
    ...["requests", "prompt_tokens", "completion_tokens"].map((count) => number(sum(rows, (each) => each[count]))),
    cost(sum(rows, (each) => each.cost)),
  ];
  const share = `Share of ${measure.title.toLowerCase()}`;
  return table([heading, share, "#Requests", "#Prompt tokens", "#Completion tokens", "#Cost"], groups.map(row));
}
