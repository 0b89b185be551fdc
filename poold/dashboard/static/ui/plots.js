// The last minutes of a model's traffic, as small plots.

import { h } from "../core/dom.js";
import { duration, number, sum } from "../core/format.js";

const BINS = 30;
const HEIGHT = 100;

/** The points, gathered into bins that end now. Bins widen as the history grows, and stay put between polls. */
export function binsOf(traffic, points = []) {
  const { now, step_s: step, window_s: window, total } = traffic;
  const oldest = Math.min(now - 1, total[0]?.time ?? now);
  const width = step * Math.max(Math.round(Math.min(now - oldest, window) / BINS / step), 1);
  const first = Math.floor(now / width) - BINS;
  const bins = Array.from({ length: BINS }, () => []);
  for (const point of points) bins[Math.floor((point.time - step) / width) - first]?.push(point);
  return Object.assign(bins, { seconds: width });
}

/** Weighted by the requests behind each point. */
export function mean(points, name) {
  const timed = points.filter((point) => point[name] != null);
  const weight = sum(timed, (point) => point.requests);
  return weight ? sum(timed, (point) => point[name] * point.requests) / weight : null;
}

/** The latest bin that has a value. */
export const lately = (name, bins) =>
  bins.map((bin) => MEASURES[name].of(bin, bins.seconds)).findLast((value) => value != null);

const rate = (name) => (bin, seconds) => sum(bin, (point) => point[name]) / seconds;
const perSecond = (value) => `${number(value, 1)}/s`;
const deepest = (bin) => Math.max(0, ...bin.map((point) => point.waiting));

export const MEASURES = {
  requests: { title: "Requests", of: rate("requests"), over: rate("failed"), show: perSecond },
  queue: { title: "Queue", of: deepest, show: number },
  ttft: { title: "First token", of: (bin) => mean(bin, "ttft_s"), show: duration },
  duration: { title: "Whole reply", of: (bin) => mean(bin, "duration_s"), show: duration },
  wait: { title: "Wait for a wake or a slot", of: (bin) => mean(bin, "wait_s"), show: duration },
  tokens: { title: "Tokens generated", of: rate("tokens"), show: perSecond },
};

/** Returns the plot, and the value at its top. */
export function plot(name, bins) {
  const { title, of, over, show } = MEASURES[name];
  const values = bins.map((bin) => of(bin, bins.seconds));
  const peak = Math.max(0, ...values);
  const scaled = (value) => (value == null ? null : (HEIGHT * value) / (peak || 1));
  const failures =
    over &&
    bars(
      bins.map((bin) => scaled(over(bin, bins.seconds))),
      "failed",
    );
  const label = `${title}: at most ${show(peak)} in the last ${duration(BINS * bins.seconds)}`;
  const props = { class: name, viewBox: `0 0 ${BINS} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
  return { peak, svg: h("svg.plot", props, h("title", {}, label), bars(values.map(scaled)), failures) };
}

export function chart(name, bins) {
  const { peak, svg } = plot(name, bins);
  const { title, show } = MEASURES[name];
  return h(
    "figure",
    {},
    h("figcaption.row.apart", {}, h("b", {}, title), h("small", {}, peak ? `peak ${show(peak)}` : "none")),
    svg,
    h("div.row.apart", {}, h("small", {}, `${duration(BINS * bins.seconds)} ago`), h("small", {}, "now")),
  );
}

function bars(heights, tone) {
  const outline = (height, x) => (height ? `M${x + 0.12} ${HEIGHT}v${-Math.max(height, 5)}h.76V${HEIGHT}z` : "");
  return h("path.bars", { class: tone, d: heights.map(outline).join("") });
}
