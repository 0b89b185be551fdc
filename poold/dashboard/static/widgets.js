// The pieces that several pages share.

import { h, patch } from "./dom.js";

export const button = (label, onclick, props = {}) => h("button", { type: "button", onclick, ...props }, label);

export const badge = (text, tone) => h("span.badge", { class: tone }, text);

export const empty = (text) => h("p.empty", {}, text);

export const note = (text, tone = "bad") => h("p.note", { class: tone }, text);

export const tick = (label, input) => h("label.tick", {}, input, label);

export const field = (label, input, hint) =>
  h("div.field", {}, h("label", {}, h("span", {}, label), input), hint && h("small", {}, hint));

export const card = (title, tools, ...body) =>
  h("section.card", { "aria-label": title }, h("header", {}, h("h2", {}, title), h("div.row", {}, tools)), body);

/** A heading that begins with "#" is that of a column of numbers. */
export function table(headings, rows) {
  const tone = (place) => (headings[place].startsWith("#") ? "number" : null);
  const head = headings.map((text, place) => h("th", { class: tone(place) }, text.replace(/^#/, "")));
  const body = rows.map((cells) =>
    h(
      "tr",
      {},
      cells.map((cell, place) => h("td", { class: tone(place) }, cell)),
    ),
  );
  return h("div.scrolls", {}, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

/** Keeps a select's options current, and its choice where that still exists. */
export function setOptions(select, values, wanted = select.value) {
  patch(
    select,
    values.map((value) => h("option", { key: value, value }, value)),
  );
  if (values.includes(wanted) && select.value !== wanted) select.value = wanted;
}

/** A form that poold's own script submits. */
export function form(submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { onsubmit }, children);
}

export function toast(text, tone = "good") {
  const toasts = document.getElementById("toasts");
  const message = note(text, tone);
  toasts.append(message);
  // Shown anew, it comes above any open dialog.
  toasts.togglePopover(false);
  toasts.togglePopover(true);
  setTimeout(() => message.remove(), tone === "good" ? 4000 : 12000);
}

export function dialog(title, ...body) {
  const close = button("✕", () => element.close(), { class: "quiet", "aria-label": "Close" });
  const element = h("dialog", { "aria-label": title }, h("header", {}, h("h2", {}, title), close), body);
  element.addEventListener("close", () => element.remove());
  document.body.append(element);
  element.showModal();
  return element;
}

export function confirmed(verb, subject, consequence) {
  const cancel = button("Cancel", () => question.close(), { autofocus: true });
  const agree = button(verb, () => question.close("yes"), { class: "danger" });
  const question = dialog(`${verb} ${subject}?`, h("p", {}, consequence), h("footer", {}, cancel, agree));
  question.classList.add("small");
  return new Promise((resolve) => question.addEventListener("close", () => resolve(question.returnValue === "yes")));
}
