// Shows Markdown as it grows. The daemon parses it, and only the tags listed here are built from the result.

import { admin } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { codeBlock } from "../ui/dialogs.js";

const PLAIN_TAGS = new Set("p br hr em strong s sub sup code blockquote ul li thead tbody tr".split(" "));
const MATH_TAGS = new Set(
  `math menclose mfrac mi mn mo mover mpadded mphantom mroot mrow mspace msqrt mstyle msub msubsup msup mtable mtd mtext
  mtr munder munderover`.split(/\s+/),
);
const GAP_MS = 100;
// Text that is added can still change the last blocks, as when a line turns out to be the head of a table.
const OPEN_BLOCKS = 2;

/** @typedef {string | [tag: string, attributes: Record<string, string>, children: any[]]} Parsed */

/** @type {(node: Parsed) => Node | string} */
function built(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, inner] = node;
  if (tag === "pre") return codeBlock(inner[0], attributes.language);
  const children = inner.map(built);
  if (MATH_TAGS.has(tag)) return mathElement(tag, attributes, children);
  if (/^h[1-6]$/.test(tag)) return h(`h${Math.min(Number(tag[1]) + 2, 6)}`, {}, children);
  switch (tag) {
    case "a":
      return h("a", { href: attributes.href, title: attributes.href, target: "_blank", rel: "noreferrer" }, children);
    case "ol":
      return h("ol", { start: attributes.start }, children);
    case "th":
    case "td":
      return h(tag, { style: { textAlign: attributes.align } }, children);
    case "table":
      return h("div.scrolls", { tabindex: 0 }, h("table", {}, children));
    default:
      return h(PLAIN_TAGS.has(tag) ? tag : "span", {}, children);
  }
}

/** @type {(tag: string, attributes: Record<string, string>, children: (Node | string)[]) => Element} */
function mathElement(tag, attributes, children) {
  const element = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return attributes.display === "block" ? h("div.scrolls", { tabindex: 0 }, element) : element;
}

export class Markdown {
  element = h("div.markdown");
  #around;
  #wanted = { text: "", isFinal: false };
  #shown = this.#wanted;
  #settled = { nodes: [], lines: 0 };
  #isRendering = false;

  /** @param {(change: () => void) => void} around It makes each change of the page. */
  constructor(around) {
    this.#around = around;
  }

  /**
   * While the text grows, only its last blocks are parsed again. The final text is parsed whole.
   * @param {string} text
   * @param {boolean} isFinal
   */
  async show(text, isFinal) {
    if (!text.startsWith(this.#wanted.text) || isFinal) this.#settled = { nodes: [], lines: 0 };
    this.#wanted = { text, isFinal };
    if (this.#isRendering) return;
    this.#isRendering = true;
    while (this.#shown !== this.#wanted) {
      this.#shown = this.#wanted;
      const content = await this.#content(this.#shown.text, this.#settled);
      this.#around(() => patch(this.element, content));
      await new Promise((resolve) => setTimeout(resolve, GAP_MS));
    }
    this.#isRendering = false;
  }

  async #content(text, settled) {
    const rest = text
      .split(/\r\n?|\n/)
      .slice(settled.lines)
      .join("\n");
    const parsed = rest && (await admin("POST", "markdown", { text: rest.toWellFormed() }).catch(() => null));
    // Text that is too long, or that arrives while the daemon is away, is shown as it is.
    if (!parsed) return [settled.nodes.map(built), rest && h("p.raw", {}, rest)];
    const nodes = [...settled.nodes, ...parsed.blocks.map((each) => each.node)];
    if (parsed.blocks.length > OPEN_BLOCKS) {
      settled.nodes = nodes.slice(0, -OPEN_BLOCKS);
      settled.lines += parsed.blocks.at(-OPEN_BLOCKS).line;
    }
    return nodes.map(built);
  }
}
