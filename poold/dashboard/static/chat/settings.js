// The system prompt, the sampling settings and the key of a chat.

import { h } from "../core/dom.js";
import { field } from "../ui/widgets.js";

/** @param {Record<string, any>} [stored] */
export function chatSettings(stored = {}) {
  const amount = (name, props) =>
    h("input", { type: "number", min: 0, placeholder: "the model's", value: stored[name], ...props });
  const system = h("textarea", { rows: 2 }, stored.system);
  const sampling = {
    temperature: amount("temperature", { max: 2, step: "any" }),
    top_p: amount("top_p", { max: 1, step: "any" }),
    max_tokens: amount("max_tokens", { min: 1 }),
  };
  const key = h("input", { type: "password", autocomplete: "off", placeholder: "your own" });
  key.value = stored.key ?? "";
  const numbers = () =>
    Object.fromEntries(
      Object.entries(sampling).flatMap(([name, input]) => (input.value ? [[name, input.valueAsNumber]] : [])),
    );
  const fields = h(
    "div.fields.short",
    {},
    field("Temperature", sampling.temperature),
    field("Top p", sampling.top_p),
    field("Most tokens", sampling.max_tokens),
    field("API key", key),
  );
  return {
    element: h(
      "details.chat-settings",
      {},
      h("summary", {}, "Settings"),
      h("div.stack", {}, field("System prompt", system), fields),
    ),
    numbers,
    system: () => system.value.trim(),
    key: () => key.value.trim() || undefined,
    toStore: () => ({ system: system.value, key: key.value, ...numbers() }),
  };
}
