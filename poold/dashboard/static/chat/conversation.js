// A conversation. It goes on while another page is shown.

import { following, h } from "../core/dom.js";
import { ask } from "./ask.js";
import { AnswerView, partsOf, questionView } from "./turns.js";

/** @import { Answer, Exchange, Question } from "./turns.js" */

const RELOADED = "Stopped, since the page was reloaded.";

/**
 * Many templates refuse an empty answer, and two questions in a row. So a question that has no answer joins the next.
 * @param {Exchange[]} exchanges
 * @param {boolean} takesImages
 */
function messagesOf(exchanges, takesImages) {
  const messages = [];
  let open = [];
  for (const [question, answer] of exchanges) {
    open.push(question);
    const content = partsOf(answer).answer;
    if (!content.trim()) continue;
    messages.push(messageOf(open, takesImages), { role: "assistant", content });
    open = [];
  }
  return [...messages, messageOf(open, takesImages)];
}

/** @type {(questions: Question[], takesImages: boolean) => object} */
function messageOf(questions, takesImages) {
  const text = questions.flatMap((each) => each.text || []).join("\n\n");
  const images = takesImages ? questions.flatMap((each) => each.images) : [];
  if (!images.length) return { role: "user", content: text || "(An image was left out.)" };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

export class Conversation {
  element = h("div.turns", { role: "log", "aria-label": "Conversation", tabindex: 0 });
  /** @type {Exchange[]} */
  exchanges = [];
  /** @type {AbortController | null} */
  #asking = null;

  /** @param {Exchange[]} [stored] */
  constructor(stored = []) {
    for (const [question, answer] of stored) {
      if (!answer.isOver) Object.assign(answer, { isOver: true, caption: "", remarks: [[RELOADED, "off"]] });
      this.#add(question, answer);
    }
  }

  get isBusy() {
    return this.#asking !== null;
  }

  get hasImages() {
    return this.#history.some(([question]) => question.images.length > 0);
  }

  /** A question that has failed stays on the page, but could make every later one fail too. */
  get #history() {
    return this.exchanges.filter(([, answer]) => !answer.hasFailed);
  }

  /**
   * @param {Question} question
   * @param {{ model: string, targets: string[], takesImages: boolean, system: string, numbers: object, key?: string }} how
   */
  async send(question, { model, targets, takesImages, system, numbers, key }) {
    /** @type {Answer} */
    const answer = { text: "", reasoning: "", remarks: [], caption: `Waiting for ${model}…`, isOver: false };
    const view = this.#add(question, answer);
    const messages = [
      ...(system ? [{ role: "system", content: system }] : []),
      ...messagesOf(this.#history, takesImages),
    ];
    this.element.scrollTop = this.element.scrollHeight;
    this.#asking = new AbortController();
    const { signal } = this.#asking;
    // The browser is about to cut the call, which would look like a fault of the router.
    const leave = () => this.stop(RELOADED);
    addEventListener("beforeunload", leave);
    await ask({ body: { model, messages, ...numbers }, key, signal, targets }, answer, () => view.show(answer));
    removeEventListener("beforeunload", leave);
    this.#asking = null;
    answer.isOver = true;
    answer.hasFailed = !answer.text && !answer.reasoning && answer.remarks.some(([, tone]) => tone === "bad");
    if (answer.hasFailed) answer.caption = "Later requests leave this question out.";
    view.show(answer);
    return answer;
  }

  stop(remark = "Stopped.") {
    this.#asking?.abort(remark);
  }

  clear() {
    this.stop();
    this.exchanges = [];
    this.element.replaceChildren();
  }

  /** @type {(question: Question, answer: Answer) => AnswerView} */
  #add(question, answer) {
    const view = new AnswerView((change) => following(this.element, change));
    this.exchanges.push([question, answer]);
    this.element.append(questionView(question), view.element);
    view.show(answer);
    return view;
  }
}
