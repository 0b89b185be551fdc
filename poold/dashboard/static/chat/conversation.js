// A conversation. It goes on while another page is shown, and is kept until the tab closes.

import { following, h } from "../core/dom.js";
import { ask } from "./ask.js";
import { AnswerView, partsOf, questionView } from "./turns.js";

function messageOf(turn) {
  if (turn.role === "assistant") return { role: "assistant", content: partsOf(turn).answer };
  const images = turn.images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, { type: "text", text: turn.text }] : turn.text };
}

export class Conversation {
  element = h("div.turns", { role: "log", "aria-label": "Conversation", tabindex: 0 });
  /** Pairs of a question and its answer. */
  exchanges = [];
  #asking = null;

  constructor(stored = []) {
    for (const [question, answer] of stored) this.#add(question, answer);
  }

  get isBusy() {
    return this.#asking !== null;
  }

  /** Resolves to whether anything was answered. */
  async send({ text, images }, { model, targets, system, numbers, key }) {
    const question = { role: "user", text, images };
    const answer = {
      role: "assistant",
      text: "",
      reasoning: "",
      remarks: [],
      caption: `Waiting for ${model}…`,
      isOver: false,
    };
    // A question that got no answer stays on the page, but is not sent again.
    const earlier = this.exchanges.filter(([, each]) => partsOf(each).answer).flat();
    const messages = [
      ...(system ? [{ role: "system", content: system }] : []),
      ...[...earlier, question].map(messageOf),
    ];
    const view = this.#add(question, answer);
    this.element.scrollTop = this.element.scrollHeight;
    this.#asking = new AbortController();
    await ask({ body: { model, messages, ...numbers }, key, signal: this.#asking.signal, targets }, answer, () =>
      view.show(answer),
    );
    this.#asking = null;
    answer.isOver = true;
    view.show(answer);
    return Boolean(answer.text || answer.reasoning);
  }

  stop() {
    this.#asking?.abort();
  }

  clear() {
    this.stop();
    this.exchanges = [];
    this.element.replaceChildren();
  }

  #add(question, answer) {
    const view = new AnswerView((change) => following(this.element, change));
    this.exchanges.push([question, answer]);
    this.element.append(questionView(question), view.element);
    view.show(answer);
    return view;
  }
}
