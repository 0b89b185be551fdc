// A conversation with a model, through the same route that clients use.

import { named, request } from "./api.js";
import { h } from "./dom.js";
import { duration, number, plural } from "./format.js";
import { pool } from "./pool.js";
import { button, card, form, note, setOptions } from "./widgets.js";

export function chatPage(wanted) {
  const chosen = () => history.replaceState(null, "", named`#chat/${(wanted = model.value)}`);
  const model = h("select", { "aria-label": "Model", onchange: chosen });
  const key = h("input", {
    type: "password",
    autocomplete: "off",
    placeholder: "API key (optional)",
    "aria-label": "API key",
  });
  const text = h("textarea", {
    rows: 2,
    placeholder: "Enter sends; Shift+Enter breaks the line",
    "aria-label": "Message",
  });
  const submit = h("button.primary", {}, "Send");
  const turns = h("div.turns.tall", { role: "log", "aria-label": "Conversation", tabindex: 0 });
  let messages = [];
  let asking = null;

  async function send() {
    const content = text.value.trim();
    if (!content || !model.value) return;
    const asked = [...messages, { role: "user", content }];
    const bubble = new Bubble(model.value);
    turns.append(h("div.turn.user", {}, content), bubble.element);
    turns.scrollTop = turns.scrollHeight;
    text.value = "";
    asking = new AbortController();
    submit.textContent = "Stop";
    try {
      const body = { model: model.value, messages: asked, stream: true, stream_options: { include_usage: true } };
      const reply = await request("POST", "v1/chat/completions", {
        body,
        key: key.value.trim() || undefined,
        signal: asking.signal,
      });
      for await (const chunk of chunksOf(reply)) {
        const atTheEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 60;
        bubble.take(chunk);
        if (atTheEnd) turns.scrollTop = turns.scrollHeight;
      }
      bubble.finish(reply.headers.get("X-Poold-Worker"));
    } catch (error) {
      bubble.fail(error);
      if (!bubble.content) text.value ||= content;
    }
    if (bubble.content && bubble.element.isConnected)
      messages = [...asked, { role: "assistant", content: bubble.content }];
    asking = null;
    submit.textContent = "Send";
  }

  function clear() {
    asking?.abort();
    messages = [];
    turns.replaceChildren();
  }

  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!asking) send();
  };
  const composer = form(() => (asking ? asking.abort() : send()), h("div.composer", {}, text, submit));
  return {
    element: card("Chat", [model, key, button("Clear", clear)], turns, composer),
    update: () =>
      setOptions(
        model,
        pool.models.map((each) => each.alias),
        wanted,
      ),
    leave: clear,
  };
}

/** One reply, as it arrives. */
class Bubble {
  #began = performance.now();
  #firstAt = null;
  #tokens = null;
  #reasoning = h("div.muted");
  #text = h("div");
  #caption = h("small");

  constructor(model) {
    this.model = model;
    this.#caption.textContent = `Waiting for ${model}…`;
    this.element = h("div.turn", {}, this.#reasoning, this.#text, this.#caption);
  }

  get content() {
    return this.#text.textContent;
  }

  take({ error, usage, choices }) {
    if (error) throw new Error(error.message);
    this.#tokens = usage?.completion_tokens ?? this.#tokens;
    const { content, reasoning, reasoning_content: olderReasoning } = choices?.[0]?.delta ?? {};
    if (!(content || reasoning || olderReasoning)) return;
    this.#firstAt ??= performance.now();
    this.#caption.textContent = this.model;
    this.#reasoning.append(reasoning ?? olderReasoning ?? "");
    this.#text.append(content ?? "");
  }

  finish(worker) {
    const [first, last] = [this.#firstAt ?? performance.now(), performance.now()];
    const speed =
      this.#tokens > 1 && last - first > 50 && `${number((1000 * (this.#tokens - 1)) / (last - first))} a second`;
    const facts = [`${this.model} on ${worker}`, `first token after ${duration((first - this.#began) / 1000)}`];
    this.#caption.textContent = [...facts, this.#tokens && plural(this.#tokens, "token"), speed]
      .filter(Boolean)
      .join(" · ");
  }

  fail(error) {
    this.#caption.replaceWith(error.name === "AbortError" ? h("small", {}, "Stopped") : note(error.message));
  }
}

async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split(/\r?\n/);
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}
