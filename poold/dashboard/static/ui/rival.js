// Notices that someone else has changed what a form edits, and moves the user's edits onto the newer version.

import { read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { button, note } from "./widgets.js";

/**
 * @typedef {object} Basis What a form edits.
 * @property {string} name
 * @property {number} version The one from which the form was filled.
 * @property {() => Promise<{ version: number } | null | undefined>} read The latest, or nothing if it is deleted.
 * @property {(latest: any) => void} reopen Opens the same dialog on that.
 */

/**
 * The basis of a form for one entry of a list such as /admin/teams. A new entry has none.
 * @param {string} list
 * @param {{ name: string, version: number } | undefined} entry
 * @param {Basis["reopen"]} reopen
 * @returns {Basis | undefined}
 */
export function entryOf(list, entry, reopen) {
  const latest = async () => (await read(list))[list].find(({ name }) => name === entry.name);
  return entry && { name: entry.name, version: entry.version, read: latest, reopen };
}

export class RivalNotice {
  element = h("div", { role: "alert" });
  #basis;
  #form;
  #initial;
  #feed;

  /**
   * @param {Basis} basis
   * @param {HTMLFormElement} form
   */
  constructor(basis, form) {
    this.#basis = basis;
    this.#form = form;
    this.#initial = valuesIn(form);
    this.#feed = new Feed(async () => ({ latest: await basis.read() }));
  }

  draw() {
    if (!this.#feed.data) return;
    const [{ latest }, { name, version }] = [this.#feed.data, this.#basis];
    const take = button("Take their changes, and keep mine", () => this.#moveOnto(latest));
    const changed = note([`Someone else has changed ${name} meanwhile. `, take], "warn");
    patch(this.element, latest ? latest.version !== version && changed : note(`${name} has been deleted.`));
  }

  drop() {
    this.#feed.drop();
  }

  #moveOnto(latest) {
    const edits = [...valuesIn(this.#form)].filter(([label, value]) => value !== this.#initial.get(label));
    this.#form.closest("dialog").close();
    this.#basis.reopen(latest);
    const form = document.querySelector("dialog[open] form");
    const controls = controlsIn(form);
    for (const [label, value] of edits) {
      Object.assign(controls.get(label) ?? {}, typeof value === "boolean" ? { checked: value } : { value });
    }
    form.firstElementChild.dispatchEvent(new Event("input", { bubbles: true }));
  }
}

/** By the words above and beside each, which stay the same when the values differ. */
function controlsIn(form) {
  const legend = (control) => control.closest("fieldset")?.querySelector("legend")?.textContent;
  const words = (control) =>
    [...(control.closest("label")?.childNodes ?? [])].find((each) => each !== control)?.textContent;
  const label = (control) => control.ariaLabel ?? words(control);
  return new Map(
    [...form.querySelectorAll("input, select, textarea")].map((each) => [`${legend(each)} ${label(each)}`, each]),
  );
}

const valuesIn = (form) =>
  new Map([...controlsIn(form)].map(([label, each]) => [label, each.type === "checkbox" ? each.checked : each.value]));
