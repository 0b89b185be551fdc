// The pieces that several pages share.

import { h, patch } from "../core/dom.js";
import { number } from "../core/format.js";
import { redraw } from "../core/pool.js";
import { may } from "../core/roles.js";

/** It is left out for a visitor whose role is below the one that it `needs`. */
export const button = (label, onclick, { needs = "member", ...props } = {}) =>
  may(needs) && h("button", { type: "button", onclick, ...props }, label);

export const badge = (text, tone) => h("span.badge", { class: tone }, text);

export const empty = (text) => h("p.empty", {}, text);

export const note = (text, tone = "bad") => h("p.note", { class: tone }, text);

export const warnings = (texts = []) => texts.map((each) => note(each, "warn"));

export const tick = (label, input) => h("label.tick", {}, input, label);

export const field = (label, input, hint) =>
  h("div.field", {}, h("label", {}, h("span", {}, label), input), hint && h("small", {}, hint));

export const card = (title, tools, ...body) =>
  h("section.card", { "aria-label": title }, h("header", {}, h("h2", {}, title), h("div.row", {}, tools)), body);

export function modelLink(alias) {
  const cut = alias.indexOf("/") + 1;
  const parts = [cut > 0 && h("span.owner", {}, alias.slice(0, cut)), h("span", {}, alias.slice(cut))];
  return h("a", { href: `#models/${encodeURIComponent(alias)}`, title: alias, "aria-label": alias }, parts);
}

export const searchBox = (label, placeholder = "Filter") =>
  h("input", { type: "search", placeholder, "aria-label": label, maxlength: 200, oninput: redraw });

/** `options` maps each text to its value. */
export const choice = (label, options) =>
  h(
    "select",
    { "aria-label": label, onchange: redraw },
    Object.entries(options).map(([text, value]) => h("option", { value }, text)),
  );

/** Keeps a select's options current, and its choice where that still exists. The empty value is called `blank`. */
export function setOptions(select, values, wanted = select.value, blank = "") {
  patch(
    select,
    values.map((value) => h("option", { key: `:${value}`, value }, value || blank)),
  );
  if (values.includes(wanted) && select.value !== wanted) select.value = wanted;
}

/** A bar that is filled by shares, each with its tone. */
export const meter = (label, shares) =>
  h(
    "span.bar.thin",
    { role: "img", "aria-label": label },
    shares
      .filter(([share]) => share > 0)
      .map(([share, tone]) => h("span", { class: tone, style: { width: `${100 * Math.min(share, 1)}%` } })),
  );

/**
 * A row is [key, ...cells]. A heading that begins with "#" is that of a column of numbers. On a narrow screen each row
 * becomes a block, in which the cells carry their headings.
 */
export function table(headings, rows) {
  const columns = headings.map((text) => ({ text: text.replace(/^#/, ""), tone: text.startsWith("#") && "number" }));
  const head = columns.map(({ text, tone }) =>
    h("th", { class: tone, scope: "col" }, h("span", { class: text === "Actions" && "unseen" }, text)),
  );
  const cell = (content, { text, tone }) => h("td", { class: tone, "data-label": text }, content);
  const body = rows.map(([key, ...cells]) =>
    h(
      "tr",
      { key: `:${key}` },
      cells.map((content, place) => cell(content, columns[place])),
    ),
  );
  return h("table.rows", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

/** What a feed has loaded, or a line that says why there is nothing yet. */
export const loaded = (feed, draw) => (feed.data ? draw(feed.data) : empty(feed.error ? "Not loaded." : "Loading…"));

/** Shows the first items of a long list, and more on request. */
export class Pager {
  constructor(step, noun) {
    Object.assign(this, { step, noun, limit: step });
  }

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

/** A form that poold's own script submits. */
export function form(submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { onsubmit }, children);
}
