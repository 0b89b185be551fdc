// A button that changes the pool. It keeps its place and its meaning, whatever the pool does.

import { reloadFeeds } from "../core/feed.js";
import { pool, redraw, refresh } from "../core/pool.js";
import { confirmed, toast } from "./dialogs.js";
import { button } from "./widgets.js";

const underWay = new Set();

/**
 * The button is busy until `run` ends, which reports the outcome itself. With a `blocked` reason it does nothing but
 * say that reason. It stays focusable, so that the keyboard's focus is never lost. A `warning` is confirmed first.
 * @param {string} label
 * @param {string} subject
 * @param {() => unknown} run
 * @param {{ blocked?: Reason, warning?: Content } & Props} [options]
 */
export function action(label, subject, run, { blocked, warning, ...props } = {}) {
  const id = `${label} ${subject}`;
  const why = underWay.has(id) ? null : pool.error ? "The pool cannot be reached." : blocked;

  async function onclick() {
    if (why) return toast(why, "off");
    if (underWay.has(id) || (warning && !(await confirmed(label, subject, warning)))) return;
    underWay.add(id);
    redraw();
    try {
      await run();
    } catch (error) {
      toast(error.message, "bad");
    }
    await Promise.all([refresh(), reloadFeeds()]);
    underWay.delete(id);
    redraw();
  }

  const state = { "aria-busy": String(underWay.has(id)), "aria-disabled": String(Boolean(why)), title: why || null };
  return button(label, onclick, { key: label, "aria-label": id, needs: "admin", ...state, ...props });
}

/**
 * For what only a config file can change.
 * @type {(name: string, files: string[]) => Reason}
 */
export const whyFixed = (name, files) =>
  files.length > 0 && `${name} is defined in ${files.join(" and ")}. Change it there, and reload that poold.`;

/** The config files among a reply's `sources`. */
export const filesIn = (sources = []) => sources.filter((each) => each !== "the API");
