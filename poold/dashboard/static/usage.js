// Requests and tokens, by model, key or day.

import { read } from "./api.js";
import { h, patch } from "./dom.js";
import { day, number, sum } from "./format.js";
import { pool } from "./pool.js";
import { card, empty, note, table } from "./widgets.js";

const PERIODS = { "Last 7 days": 7, Today: 1, "Last 30 days": 30, "Last 365 days": 365 };
const COUNTS = ["requests", "prompt_tokens", "completion_tokens"];
const RELOAD_S = 10;

export function usagePage() {
  const options = Object.entries(PERIODS).map(([text, value]) => h("option", { value }, text));
  const period = h("select", { "aria-label": "Period", onchange: load }, options);
  const body = h("div.stack");
  let loadedAt = 0;

  async function load() {
    loadedAt = pool.now;
    const days = period.value;
    try {
      const { usage } = await read("usage", { since: day(pool.now - (days - 1) * 86400) });
      const tables = usage.length
        ? ["Model", "Key", "Day"].map((by) => totals(usage, by))
        : empty("No requests in this period.");
      if (days === period.value) patch(body, tables);
    } catch (error) {
      patch(body, note(error.message));
    }
  }

  const update = () => pool.now - loadedAt > RELOAD_S && load();
  return { element: card("Usage", [h("small", {}, "Days are in UTC"), period], h("div.usage", {}, body)), update };
}

function totals(usage, heading) {
  const groups = [...Map.groupBy(usage, (row) => row[heading.toLowerCase()])].map(([name, rows]) => {
    const counts = COUNTS.map((count) => sum(rows, (row) => row[count]));
    return { name, counts, tokens: counts[1] + counts[2] };
  });
  groups.sort(heading === "Day" ? (a, b) => b.name.localeCompare(a.name) : (a, b) => b.tokens - a.tokens);
  const all = sum(groups, (group) => group.tokens) || 1;
  const share = ({ tokens }) => {
    const part = h("span.awake", { style: { width: `${(100 * tokens) / all}%` } });
    return h("span.bar.thin", { role: "img", "aria-label": `${number((100 * tokens) / all)}%` }, part);
  };
  const rows = groups.map((group) => [group.name, share(group), ...group.counts.map((count) => number(count))]);
  return table([heading, "Share of tokens", "#Requests", "#Prompt tokens", "#Completion tokens"], rows);
}
