// The pieces that several pages share.

import { h, patch } from "../core/dom.js";
import { number } from "../core/format.js";
import { redraw } from "../core/pool.js";
import { may } from "../core/roles.js";
import { fitted, isPhone } from "./fitting.js";

/**
 * It is left out for a visitor whose role is below the one that it `needs`.
 * @param {Content} label
 * @param {(event: any) => unknown} onclick
 * @param {Props} [props]
 */
export const button = (label, onclick, { needs = "member", ...props } = {}) =>
  may(needs) && h("button", { type: "button", onclick, ...props }, label);

/** @type {(text: Content, tone: string) => HTMLElement} */
export const badge = (text, tone) => h("span.badge", { class: tone }, text);

/** @param {Content} text */
export const empty = (text) => h("p.empty", {}, text);

/** @type {(text: Content, tone?: string) => HTMLElement} */
export const note = (text, tone = "bad") => fitted(h("p.note", { class: tone }, text));

/** @param {string[]} [texts] */
export const warnings = (texts = []) => texts.map((each) => note(each, "warn"));

/** @type {(label: Content, input: HTMLElement) => HTMLElement} */
export const tick = (label, input) => h("label.tick", {}, input, label);

/** @type {(label: Content, input: HTMLElement, hint?: Content) => HTMLElement} */
export const field = (label, input, hint) =>
  h("div.field", {}, h("label", {}, h("span", {}, label), input), hint && h("small", {}, hint));

/** @type {(title: string, tools: Content, ...body: Content[]) => HTMLElement} */
export const card = (title, tools, ...body) =>
  h("section.card", { "aria-label": title }, h("header", {}, h("h2", {}, title), h("div.row", {}, tools)), body);

/** @param {string} alias */
export function modelLink(alias) {
  const cut = alias.indexOf("/") + 1;
  const parts = [cut > 0 && h("span.owner", {}, alias.slice(0, cut)), h("span", {}, alias.slice(cut))];
  return h("a", { href: `#models/${encodeURIComponent(alias)}`, title: alias, "aria-label": alias }, parts);
}

/**
 * Keeps a control's value in the page's entry of the browser's history, so that Back and a reload bring it back.
 * @template {HTMLInputElement | HTMLSelectElement} Control
 * @param {Control} control
 */
export function kept(control, name = control.getAttribute("aria-label")) {
  const [property, value] = [control.type === "checkbox" ? "checked" : "value", history.state?.[name]];
  // Its other options come with the data.
  if (value && control instanceof HTMLSelectElement && !control.length) control.append(new Option(value, value));
  if (value != null) control[property] = value;
  control.addEventListener("input", () => history.replaceState({ ...history.state, [name]: control[property] }, ""));
  return control;
}

/** @type {(label: string, placeholder?: string) => HTMLInputElement} */
export const searchBox = (label, placeholder = "Filter") =>
  kept(h("input", { type: "search", placeholder, "aria-label": label, maxlength: 200, oninput: redraw }));

/**
 * @param {string} label
 * @param {Record<string, string | number>} options The value of each text.
 */
export const choice = (label, options) =>
  h(
    "select",
    { "aria-label": label, onchange: redraw },
    Object.entries(options).map(([text, value]) => h("option", { value }, text)),
  );

/**
 * Keeps a select's options current, and its choice where that still exists. The empty value is called `blank`.
 * @param {HTMLSelectElement} select
 * @param {string[]} values
 */
export function setOptions(select, values, wanted = select.value, blank = "") {
  patch(
    select,
    values.map((value) => h("option", { key: `:${value}`, value }, value || blank)),
  );
  if (values.includes(wanted) && select.value !== wanted) select.value = wanted;
}

/**
 * A bar that is filled by shares, each with its tone.
 * @type {(label: string, shares: any[][]) => HTMLElement}
 */
export const meter = (label, shares) =>
  h(
    "span.bar.thin",
    { role: "img", "aria-label": label },
    shares
      .filter(([share]) => share > 0)
      .map(([share, tone]) => h("span", { class: tone, style: { width: `${100 * Math.min(share, 1)}%` } })),
  );

/**
 * A row is [key, ...cells]. A heading that begins with "#" is that of a column of numbers. Where the columns have too
 * little room, each row becomes a block, in which the cells carry their headings. Long texts are folded.
 * @param {string[]} headings
 * @param {Content[][]} rows
 */
export function table(headings, rows) {
  const columns = headings.map((text) => ({ text: text.replace(/^#/, ""), tone: text.startsWith("#") && "number" }));
  const head = columns.map(({ text, tone }) =>
    h("th", { class: tone, scope: "col" }, h("span", { class: text === "Actions" && "unseen" }, text)),
  );
  const cell = (content, place) =>
    fitted(h("td", { class: columns[place].tone, "data-label": columns[place].text }, content));
  const body = rows.map(([key, ...cells]) => h("tr", { key: `:${key}` }, cells.map(cell)));
  // A container query cannot read a variable, but its em is the container's font size.
  const style = { fontSize: `${Math.max(columns.length, 5)}rem` };
  return h("div.table", { style }, h("table.rows", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

/**
 * What a feed has loaded, or a line that says why there is nothing yet.
 * @type {(feed: import("../core/feed.js").Feed, draw: (data: any) => Content) => Content}
 */
export const loaded = (feed, draw) => (feed.data ? draw(feed.data) : empty(feed.error ? "Not loaded." : "Loading…"));

// A row is several times as tall there, and what follows the list must stay within reach.
const FIRST_ON_A_PHONE = 10;

/** Shows the first items of a long list, and more on request. */
export class Pager {
  /**
   * @param {number} step
   * @param {string} noun
   */
  constructor(step, noun) {
    this.step = step;
    this.noun = noun;
    this.limit = isPhone() ? Math.min(step, FIRST_ON_A_PHONE) : step;
  }

  /** @type {<Item>(items: Item[]) => Item[]} */
  of(items) {
    return items.slice(0, this.limit);
  }

  /** `count` is the length of the whole list, or anything above the limit if that is not known. */
  more(count, isKnown = true) {
    const grow = () => {
      this.limit += this.step;
      redraw();
    };
    const left = isKnown && h("small", {}, `${number(this.limit)} of ${number(count)} are shown.`);
    return count > this.limit && h("p.row.more", { key: "more" }, button(`Show more ${this.noun}`, grow), left);
  }
}

/**
 * A form that poold's own script submits.
 * @param {() => unknown} submit
 * @param {...Content} children
 */
export function form(submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { onsubmit }, children);
}
