// How a client calls a model, for the task that the model has.

import { codeBlock } from "../ui/dialogs.js";

const BODIES = {
  chat: ["chat/completions", { messages: [{ role: "user", content: "Hello" }] }],
  embeddings: ["embeddings", { input: "Hello" }],
  rerank: ["rerank", { query: "Hello", documents: ["Hi", "Bye"] }],
  speech: ["audio/speech", { input: "Hello", voice: "alloy" }],
  images: ["images/generations", { prompt: "A lighthouse" }],
};

/**
 * What a model is for, or "chat" if that is not known.
 * @type {(capabilities: string[]) => string}
 */
export const taskOf = (capabilities) =>
  [...Object.keys(BODIES), "transcription"].find((each) => capabilities.includes(each)) ?? "chat";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** @type {(model: ModelSummary) => Content} */
export function examples({ alias, capabilities }) {
  const [base, task] = [new URL("v1", location.href).href, taskOf(capabilities)];
  const [path, body] = BODIES[task] ?? ["audio/transcriptions"];
  const content = body
    ? ["-H 'Content-Type: application/json'", `-d ${quoted(JSON.stringify({ model: alias, ...body }))}`]
    : [`--form-string ${quoted(`model=${alias}`)}`, "-F file=@speech.wav"];
  const curl = [`curl ${quoted(`${base}/${path}`)}`, '-H "Authorization: Bearer $OPENAI_API_KEY"', ...content];
  const python = [
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(base)})`,
    `reply = client.chat.completions.create(model=${JSON.stringify(alias)}, messages=[{"role": "user", "content": "Hello"}])`,
    "print(reply.choices[0].message.content)",
  ];
  return [codeBlock(curl.join(" \\\n  "), "Shell"), task === "chat" && codeBlock(python.join("\n"), "Python")];
}
