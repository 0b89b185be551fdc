// The turns of a conversation on the page. A turn is plain data, so that it can be stored.

import { h, patch } from "../core/dom.js";
import { plural } from "../core/format.js";
import { note } from "../ui/widgets.js";
import { Markdown } from "./markdown.js";

/**
 * @typedef {{ text: string, images: string[], lostImages?: number }} Question An image is a data URL.
 * @typedef {object} Answer
 * @property {string} text
 * @property {string} reasoning
 * @property {[text: string, tone: string][]} remarks
 * @property {string} caption
 * @property {boolean} isOver
 * @property {boolean} [hasFailed] Nothing came but an error.
 * @typedef {[Question, Answer]} Exchange
 */

/** @param {Question} question */
export function questionView({ text, images, lostImages }) {
  const pictures = images.map((src, place) => h("img", { src, alt: `Attached image ${place + 1}` }));
  return h("div.turn.user", {}, pictures.length > 0 && h("div.row", {}, pictures), lostNote(lostImages), text);
}

/** @param {number} [count] */
export function lostNote(count) {
  return count > 0 && note(`The browser had no room to keep ${plural(count, "image")} over the reload.`, "warn");
}

/**
 * Without a reasoning parser, a model's thoughts come in its text. Some templates leave out the opening tag.
 * @param {Answer} answer
 */
export function partsOf({ text, reasoning }) {
  const found = /^\s*<think>(.*?)(?:<\/think>(.*))?$/s.exec(text) ?? /^([^`]*?)\n<\/think>(.*)$/s.exec(text);
  return found
    ? { thoughts: reasoning + found[1], answer: (found[2] ?? "").trimStart() }
    : { thoughts: reasoning, answer: text };
}

export class AnswerView {
  #thoughts = h("div.raw.muted");
  #summary = h("summary");
  #fold = h("details", { hidden: true }, this.#summary, this.#thoughts);
  #footer = h("div.stack");
  #markdown;
  #around;

  /** @param {(change: () => void) => void} around It makes each change of the page. */
  constructor(around) {
    this.#around = around;
    this.#markdown = new Markdown(around);
    this.element = h("div.turn", {}, this.#fold, this.#markdown.element, this.#footer);
  }

  /** @param {Answer} turn */
  show(turn) {
    const { thoughts, answer } = partsOf(turn);
    this.#markdown.show(answer, turn.isOver);
    this.#around(() => {
      this.#fold.hidden = !thoughts.trim();
      patch(this.#summary, answer || turn.isOver ? "Reasoning" : "Reasoning…");
      patch(this.#thoughts, thoughts.trim());
      const remarks = turn.remarks.map(([text, tone]) => note(text, tone));
      patch(this.#footer, remarks, h("small", {}, turn.caption));
    });
  }
}
