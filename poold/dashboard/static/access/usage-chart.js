// Usage by day, as bars that are stacked by team, key or model.

import { h } from "../core/dom.js";
import { sum } from "../core/format.js";

const HEIGHT = 100;
export const SERIES = 6;

/** The first few groups have a colour each, and the rest share one. */
export const seriesTone = (rank) => `series-${Math.min(rank, SERIES - 1)}`;

/** `groups` are { name, rows }, the largest first. `measure` is { title, of, show }. */
export function usageChart(days, groups, measure) {
  const places = new Map(days.map((each, place) => [each, place]));
  const series = groups.slice(0, SERIES).map(({ name, rows }, rank) => {
    const isRest = rank === SERIES - 1 && groups.length > SERIES;
    const values = days.map(() => 0);
    for (const row of isRest ? groups.slice(rank).flatMap((each) => each.rows) : rows) {
      if (places.has(row.day)) values[places.get(row.day)] += measure.of(row);
    }
    return { name: isRest ? `${groups.length - rank} others` : name, values, tone: seriesTone(rank) };
  });
  const totals = days.map((_, place) => sum(series, (each) => each.values[place]));
  const peak = Math.max(...totals);

  function bar(name, place) {
    let top = HEIGHT;
    return series.map(({ name: group, values, tone }) => {
      const height = (HEIGHT * values[place]) / (peak || 1);
      top -= height;
      const props = { class: tone, x: place + 0.1, y: top, width: 0.8, height };
      return height > 0 && h("rect", props, h("title", {}, `${name}, ${group}: ${measure.show(values[place])}`));
    });
  }

  const label = `${measure.title} by day, at most ${measure.show(peak)}`;
  const props = {
    viewBox: `0 0 ${days.length} ${HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": label,
  };
  const legend = series.map(({ name, tone }) => h("span.chip", { class: tone }, name));
  return h(
    "figure.usage-chart",
    {},
    h("figcaption.row.apart", {}, h("div.row", {}, legend), h("small", {}, `peak ${measure.show(peak)} a day`)),
    h("svg", props, days.map(bar)),
    h("div.row.apart", {}, h("small", {}, days[0]), h("small", {}, days.length > 1 && days.at(-1))),
  );
}
