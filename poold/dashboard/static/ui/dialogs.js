// What appears above the page: messages, dialogs, and forms in dialogs.

import { h, patch } from "../core/dom.js";
import { reloadFeeds } from "../core/feed.js";
import { whyNotLive } from "../core/liveness.js";
import { refresh, watch } from "../core/pool.js";
import { button, form, note } from "./widgets.js";

const TOASTS_SHOWN = 3;

export function toast(text, tone = "good") {
  const toasts = document.getElementById("toasts");
  const message = note(text, tone);
  toasts.append(message);
  while (toasts.children.length > TOASTS_SHOWN) toasts.firstChild.remove();
  // Shown anew, it comes above any open dialog.
  toasts.togglePopover(false);
  toasts.togglePopover(true);
  setTimeout(() => message.remove(), tone === "good" ? 4000 : 12000);
}

/** A reply with warnings is no plain success. */
export const report = (message, doubts = []) =>
  toast([message, ...doubts.slice(0, 3)].join("\n"), doubts.length ? "warn" : "good");

export function dialog(title, ...body) {
  const close = button("✕", () => element.close(), { class: "quiet", "aria-label": "Close" });
  // The page's own banner is behind the backdrop.
  const trouble = h("p.note.bad.stale", { role: "alert", hidden: true });
  const element = h("dialog", { "aria-label": title }, h("header", {}, h("h2", {}, title), close), trouble, body);
  whileOpen(element, () => {
    patch(trouble, whyNotLive());
    trouble.hidden = !whyNotLive();
  });
  element.addEventListener("close", () => element.remove());
  document.body.append(element);
  element.showModal();
  return element;
}

export function whileOpen(element, draw) {
  element.addEventListener("close", watch(draw));
  draw();
}

export function confirmed(verb, subject, consequence) {
  const cancel = button("Cancel", () => question.close(), { autofocus: true });
  const agree = button(verb, () => question.close("yes"), { class: "danger" });
  const question = dialog(`${verb} ${subject}?`, h("p", {}, consequence), h("footer", {}, cancel, agree));
  question.classList.add("small");
  return new Promise((resolve) => question.addEventListener("close", () => resolve(question.returnValue === "yes")));
}

/**
 * A dialog whose form is sent once at a time. It closes if `send` succeeds, and shows the error otherwise. Only a `send`
 * that is `abortable` can be cancelled: it gets a signal, and must then leave nothing changed.
 */
export function formDialog({ title, verb, send, abortable = false }, ...body) {
  const trouble = h("div", { role: "alert" });
  const submit = h("button.primary", {}, verb);
  const closed = new AbortController();
  let isBusy = false;

  function setBusy(value) {
    isBusy = value;
    submit.setAttribute("aria-busy", value);
    cancel.setAttribute("aria-disabled", value && !abortable);
    patch(trouble, value && note("Working…", "off"));
  }

  async function run() {
    if (isBusy || submit.getAttribute("aria-disabled") === "true") return;
    setBusy(true);
    try {
      const then = await send(closed.signal);
      element.close();
      then?.();
      refresh();
      reloadFeeds();
    } catch (error) {
      setBusy(false);
      if (element.open) patch(trouble, note(error.message));
      else if (error.name !== "AbortError") toast(error.message, "bad");
    }
  }

  const cancel = button("Cancel", () => (isBusy && !abortable) || element.close());
  const fields = form(run, body, h("div.stack.sticky", {}, trouble, h("footer", {}, cancel, submit)));
  const element = dialog(title, fields);
  element.addEventListener("close", () => closed.abort());
  return { element, fields, submit };
}

/** The clipboard API exists only on HTTPS and localhost, so elsewhere the element's text is selected and copied. */
export async function copy(element) {
  if (element.select) element.select();
  else getSelection().selectAllChildren(element);
  const copied = await (navigator.clipboard?.writeText(element.value ?? element.textContent).then(
    () => true,
    () => false,
  ) ?? document.execCommand("copy"));
  toast(copied ? "Copied." : "The browser refused. Copy it by hand.", copied ? "good" : "warn");
}

export function codeBlock(text, caption = "") {
  const onclick = (event) => copy(event.target.closest(".code-block").querySelector("pre"));
  const header = h("div.row.apart", {}, h("small", {}, caption), button("Copy", onclick, { class: "quiet" }));
  return h("div.code-block", {}, header, h("pre", { tabindex: 0 }, h("code", {}, text)));
}
