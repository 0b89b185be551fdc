// What appears above the page: messages, dialogs, and forms in dialogs.

import { isOutage } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { reloadFeeds } from "../core/feed.js";
import { whyNotLive } from "../core/liveness.js";
import { pool, refresh, watch } from "../core/pool.js";
import { PlanBox } from "./plan.js";
import { RivalNotice } from "./rival.js";
import { button, form, note } from "./widgets.js";

const TOASTS_SHOWN = 3;

/**
 * @param {string} text
 * @param {string} [tone]
 */
export function toast(text, tone = "good") {
  const toasts = document.getElementById("toasts");
  const message = note(text, tone);
  toasts.append(message);
  while (toasts.children.length > TOASTS_SHOWN) toasts.firstChild.remove();
  // Shown anew, it comes above any open dialog.
  toasts.togglePopover(false);
  toasts.togglePopover(true);
  // One that has been unfolded stays until it is folded again.
  const expire = () => (message.querySelector("[open]") ? setTimeout(expire, 1000) : message.remove());
  setTimeout(expire, tone === "good" ? 4000 : 12000);
}

/**
 * A reply with warnings is no plain success.
 * @param {string} message
 * @param {string[]} [doubts]
 */
export const report = (message, doubts = []) =>
  toast([message, ...doubts.slice(0, 3)].join("\n"), doubts.length ? "warn" : "good");

/**
 * @param {string} title
 * @param {...Content} body
 */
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

/**
 * @param {HTMLDialogElement} element
 * @param {() => void} draw
 */
export function whileOpen(element, draw) {
  element.addEventListener("close", watch(draw));
  draw();
}

/** @type {(verb: string, subject: string, consequence: Content) => Promise<boolean>} */
export function confirmed(verb, subject, consequence) {
  const cancel = button(/^(Cancel|Abort)/.test(verb) ? "Let it run" : "Cancel", () => question.close(), {
    autofocus: true,
  });
  const agree = button(verb, () => question.close("yes"), { class: "danger" });
  const question = dialog(`${verb} ${subject}?`, h("p", {}, consequence), h("footer", {}, cancel, agree));
  question.classList.add("small");
  return new Promise((resolve) => question.addEventListener("close", () => resolve(question.returnValue === "yes")));
}

/**
 * Every form in a dialog. Enter sends it, as does Ctrl+Enter in a box of several lines, and only once at a time. It
 * closes if that succeeds. An error stays until the form is edited, or until the outage that caused it ends.
 * @param {object} options
 * @param {string} options.title
 * @param {string} options.verb
 * @param {(signal: AbortSignal) => Promise<void | (() => void)>} options.send May return what follows the closing.
 * @param {boolean} [options.abortable] Cancel aborts `send`, which must then leave nothing changed.
 * @param {() => Reason} [options.check] Why the form cannot be sent as it is. It may also throw that.
 * @param {(signal: AbortSignal) => Promise<Content>} [options.plan] Asks the daemon what `send` would do.
 * @param {import("./rival.js").Basis} [options.basis] What the form edits, if others can change that too.
 * @param {...Content} body
 */
export function formDialog({ title, verb, send, abortable = false, check, plan, basis }, ...body) {
  const [trouble, submit, closed] = [
    h("div.outcome", { role: "alert" }),
    h("button.primary", {}, verb),
    new AbortController(),
  ];
  let [isBusy, wasOutage] = [false, false];

  function whyNot() {
    try {
      return check?.();
    } catch (error) {
      return error.message;
    }
  }

  function show({ busy = false, error = null } = {}) {
    [isBusy, wasOutage] = [busy, Boolean(error && pool.error && isOutage(error))];
    submit.ariaBusy = String(busy);
    cancel.ariaDisabled = String(busy && !abortable);
    patch(trouble, busy ? note("Working…", "off") : error && note(error.message));
  }

  async function run() {
    if (isBusy) return;
    if (whyNot()) return show({ error: new Error(whyNot()) });
    show({ busy: true });
    try {
      const then = await send(closed.signal);
      element.close();
      if (then) then();
    } catch (error) {
      if (isOutage(error)) await refresh();
      if (element.open) show({ error });
      else if (error.name !== "AbortError") toast(error.message, "bad");
    }
    refresh();
    reloadFeeds();
  }

  function edited() {
    if (!isBusy) show();
    submit.ariaDisabled = String(Boolean(whyNot()));
    planBox?.formChanged(whyNot());
  }

  const cancel = button("Cancel", () => (isBusy && !abortable) || element.close());
  const fields = form(run, body);
  const [planBox, rival] = [plan && new PlanBox(plan), basis && new RivalNotice(basis, fields)];
  const foot = [rival?.element, planBox?.element, trouble, h("footer", {}, cancel, submit)];
  fields.append(h("div.stack.sticky", {}, foot));
  fields.oninput = edited;
  fields.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) fields.requestSubmit();
  };
  const element = dialog(title, fields);
  element.addEventListener("close", () => {
    closed.abort();
    planBox?.cancel();
    rival?.drop();
  });
  whileOpen(element, () => {
    if (wasOutage && !pool.error) show();
    if (!isBusy) planBox?.poolChanged();
    rival?.draw();
  });
  edited();
  return element;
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

/** @type {(text: string, caption?: string) => HTMLElement} */
export function codeBlock(text, caption = "") {
  const onclick = (event) => copy(event.target.closest(".code-block").querySelector("pre"));
  const header = h("div.row.apart", {}, h("small", {}, caption), button("Copy", onclick, { class: "quiet" }));
  return h("div.code-block", {}, header, h("pre", { tabindex: 0 }, h("code", {}, text)));
}
