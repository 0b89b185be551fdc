// Keeps text of any length from breaking the layout around it.

import { h } from "../core/dom.js";

const LONG_WORD = /\S{24}/;
const SENTENCE_CHARS = 48;
const FOLDED_CHARS = 400;
const FOLDED_LINES = 6;

export const isPhone = () => matchMedia("(max-width: 760px)").matches;

const isLong = (text) => text.length > FOLDED_CHARS || text.split("\n").length > FOLDED_LINES;

/**
 * Marks an element that needs room for a sentence or a long word, and folds each long text in it to its first lines.
 * @template {HTMLElement} Box
 * @param {Box} element
 */
export function fitted(element) {
  const [walker, texts] = [document.createTreeWalker(element, NodeFilter.SHOW_TEXT), []];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const node of texts) {
    const text = node.textContent;
    if (text.length > SENTENCE_CHARS || LONG_WORD.test(text)) element.classList.add("wordy");
    if (isLong(text) && !node.parentElement.closest("pre, a, button, summary"))
      node.parentElement.replaceChild(h("details.fold", {}, h("summary", {}, h("span", {}, text))), node);
  }
  return element;
}
