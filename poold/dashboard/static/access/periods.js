// The days that the usage is shown for. They are in UTC, and a week begins on Monday, as for a budget.

import { h } from "../core/dom.js";
import { day } from "../core/format.js";
import { pool, redraw } from "../core/pool.js";
import { choice, kept } from "../ui/widgets.js";

const DAY_S = 86400;
const RANGE = "From … to …";

/** @typedef {{ since?: string, until?: string }} Days Both days count. One that is missing sets no bound. */

/** @param {number} back */
export const daysAgo = (back) => day(pool.now - back * DAY_S);

const today = () => new Date(1000 * pool.now);
const sinceMonday = () => (today().getUTCDay() + 6) % 7;
const firstOfMonth = (date) => `${date.slice(0, 8)}01`;

/** @type {Record<string, () => Days>} */
const PERIODS = {
  "Last 7 days": () => ({ since: daysAgo(6) }),
  "Last 30 days": () => ({ since: daysAgo(29) }),
  Today: () => ({ since: daysAgo(0) }),
  "This week": () => ({ since: daysAgo(sinceMonday()) }),
  "Last week": () => ({ since: daysAgo(sinceMonday() + 7), until: daysAgo(sinceMonday() + 1) }),
  "This month": () => ({ since: firstOfMonth(daysAgo(0)) }),
  "Last month": () => {
    const until = daysAgo(today().getUTCDate());
    return { since: firstOfMonth(until), until };
  },
  "In total": () => ({}),
};

export function periodChoice() {
  const period = kept(choice("Period", Object.fromEntries([...Object.keys(PERIODS), RANGE].map((at) => [at, at]))));
  const [since, until] = ["First day", "Last day"].map((label) =>
    kept(h("input", { type: "date", max: "9999-12-31", "aria-label": label, oninput: redraw })),
  );

  /** @returns {Days} */
  function days() {
    since.hidden = until.hidden = period.value !== RANGE;
    if (period.value === RANGE) return { since: since.value || undefined, until: until.value || undefined };
    const chosen = PERIODS[period.value]();
    // A range begins as the period that was shown before.
    [since.value, until.value] = [chosen.since ?? "", chosen.until ?? daysAgo(0)];
    return chosen;
  }

  return { controls: [period, since, until], days };
}

/**
 * Each day of a period up to today. One of more than a year begins with its first usage.
 * @param {Days} period
 * @param {string} firstUsed
 */
export function eachDay({ since, until }, firstUsed) {
  const seconds = (date) => Date.parse(date) / 1000;
  const last = Math.min(pool.now, until ? seconds(until) : Infinity);
  const first = seconds(since && last - seconds(since) <= 366 * DAY_S ? since : firstUsed);
  return Array.from({ length: Math.floor((last - first) / DAY_S) + 1 }, (_, place) => day(first + place * DAY_S));
}
