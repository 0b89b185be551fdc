// Shows what a form would do. The daemon is asked again when the form or the pool changes, and after an outage.

import { isOutage } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { layout, pool } from "../core/pool.js";
import { note } from "./widgets.js";

// A plan may ask the Hub about a model, so it waits for a pause in the typing.
const PAUSE_MS = 400;
const FRESH_MS = 4000;

export class PlanBox {
  element = h("div.stack.preview", { role: "status", "aria-label": "Plan", tabindex: 0 });
  #ask;
  #pause = 0;
  #asking = new AbortController();
  /** Says whether the pool calls for a new plan. */
  #isDue = () => false;

  /** @param {(signal: AbortSignal) => Promise<Content>} ask */
  constructor(ask) {
    this.#ask = ask;
  }

  /** @param {Reason} [whyNot] Why the form has nothing to plan. */
  formChanged(whyNot) {
    this.cancel();
    patch(this.element, note(whyNot || "Planning…", "off"));
    if (!whyNot) this.#pause = setTimeout(() => this.#plan(), PAUSE_MS);
  }

  poolChanged() {
    if (!pool.error && this.#isDue()) this.#plan();
  }

  cancel() {
    clearTimeout(this.#pause);
    this.#asking.abort();
    this.#isDue = () => false;
  }

  async #plan() {
    this.cancel();
    this.#asking = new AbortController();
    const [{ signal }, seen] = [this.#asking, layout()];
    const { notes, isLost } = await this.#ask(signal).then(
      (notes) => ({ notes, isLost: false }),
      (error) => ({ notes: note(error.message), isLost: isOutage(error) }),
    );
    if (signal.aborted) return;
    patch(this.element, notes);
    const freshUntil = performance.now() + FRESH_MS;
    this.#isDue = () => isLost || (performance.now() > freshUntil && layout() !== seen);
  }
}

/**
 * A list of names, each with its reason.
 * @param {[string, string][]} pairs
 */
export const reasons = (pairs) =>
  h(
    "ul.reasons",
    { "aria-label": "Reasons" },
    pairs.map(([name, why]) => h("li", {}, h("b", {}, name), " ", why)),
  );
