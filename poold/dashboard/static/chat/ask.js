// Streams one answer into a turn, through the same route that clients use.

import { linesOf, request } from "../core/api.js";
import { duration, facts, number, plural } from "../core/format.js";
import { instances, modelNamed } from "../core/pool.js";

const BROKE_OFF = "The answer broke off before its end.";

/**
 * @param {{ body: any, key?: string, signal: AbortSignal, targets: string[] }} call `targets` are the models of a
 *   split. The reason of an abort is the remark that the turn gets.
 * @param {import("./turns.js").Answer} turn
 * @param {() => void} changed It is called whenever the turn has grown.
 */
export async function ask({ body, key, signal, targets }, turn, changed) {
  const seen = { began: performance.now(), firstAt: null, usage: null, finish: null, model: null, isDone: false };
  let reply;
  try {
    const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
    reply = await request("POST", "v1/chat/completions", { body: streamed, key, signal });
    for await (const line of linesOf(reply)) {
      const data = line.startsWith("data:") && line.slice("data:".length).trim();
      if (data === "[DONE]") seen.isDone = true;
      else if (data && take(JSON.parse(data), turn, seen)) changed();
    }
    if (seen.finish === "length") turn.remarks.push([whyCut(body, seen), "warn"]);
    else if (!seen.finish && !seen.isDone) turn.remarks.push([BROKE_OFF, "bad"]);
  } catch (error) {
    turn.remarks.push(signal.aborted ? [signal.reason, "off"] : [explained(error, body.model), "bad"]);
  }
  const served = servedBy(reply, seen);
  const isOwn = (name) => name === served || modelNamed(served)?.other_names.includes(name);
  if (served && ![body.model, ...targets].some(isOwn)) {
    turn.remarks.unshift([`${body.model} could not serve, so its fallback ${served} answered.`, "warn"]);
  }
  turn.caption = seen.firstAt ? caption(served ?? body.model, reply.headers.get("X-Poold-Worker"), seen) : "";
}

/** Returns whether the chunk has added text. */
function take({ error, usage, choices, model }, turn, seen) {
  if (error) throw new Error(error.message);
  const { delta = {}, finish_reason: finish } = choices?.[0] ?? {};
  Object.assign(seen, { usage: usage ?? seen.usage, finish: finish ?? seen.finish, model: model ?? seen.model });
  const [text, reasoning] = [delta.content ?? "", delta.reasoning ?? delta.reasoning_content ?? ""];
  if (!text && !reasoning) return false;
  seen.firstAt ??= performance.now();
  turn.text += text;
  turn.reasoning += reasoning;
  turn.caption = "";
  return true;
}

/** A remote service names the model in its own way, so the instance is the better witness. */
function servedBy(reply, { model }) {
  const id = reply?.headers.get("X-Poold-Instance");
  return instances().find((each) => each.id === id)?.model ?? (modelNamed(model) ? model : null);
}

function whyCut({ max_tokens: limit }, { usage }) {
  if (limit && (!usage || usage.completion_tokens >= limit))
    return `The answer was cut at the limit of ${plural(limit, "token")}.`;
  return "The answer was cut, since the model's context or its output limit is used up. Clear the chat to make room.";
}

function explained({ name, status, message }, model) {
  // Each browser has its own words for a connection that is lost.
  if (name === "TypeError") return BROKE_OFF;
  if (status === 401) return `${message} Enter one under Settings.`;
  const isBare = status === 404 && (message.startsWith("The router answered") || /^not found\.?$/i.test(message));
  return isBare ? `${model} does not take chat requests. Its page shows how to call it.` : message;
}

function caption(model, worker, { began, firstAt, usage }) {
  const [tokens, lastedMs] = [usage?.completion_tokens, performance.now() - firstAt];
  return facts(
    worker ? `${model} on ${decodeURIComponent(worker)}` : model,
    `first token after ${duration((firstAt - began) / 1000)}`,
    tokens && plural(tokens, "token"),
    tokens > 1 && lastedMs > 50 && `${number((1000 * (tokens - 1)) / lastedMs)} a second`,
  );
}
