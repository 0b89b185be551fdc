// The form for a model's spec. The daemon describes the fields, so every field of every engine is here.

import { read } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { formDialog, whileOpen } from "../ui/dialogs.js";
import { field, tick } from "../ui/widgets.js";
import { inputFor, json } from "./inputs.js";
import { gpuChoices } from "./picker.js";

/** These come first, as does any field that the model has set. */
const USUAL =
  `model_name alias engine command url api_key served_name memory_gib max_model_len min_replicas max_replicas
  always_on exclusive fake`.split(/\s+/);
let described;

export async function specFields() {
  described ??= (await read("form")).fields;
  return described;
}

/** A view of a model says where it runs in `worker_id`. This is its spec as it was given. */
export const specOfView = (view) => ({ ...view, worker_id: view.pinned_worker_id });

const isPath = (source) => /^[/~]/.test(source);

const aliasFor = (source) =>
  isPath(source) ? (source.split("/").findLast(Boolean) ?? "").replace(/[^\w.:@+-]/g, "-") : source;

export class SpecForm {
  #entries = new Map();
  #extra = json();
  #picker = h("div.picker");
  #gpus = h("fieldset", {}, h("legend", {}, "GPUs ", h("small", {}, "Pick none, and poold chooses.")), this.#picker);
  #isNew;
  #plan = null;
  /** The daemon chooses it by the model's name, and says so in a plan. */
  #automaticEngine = null;

  /** Without a `spec`, the form is for a new model. */
  constructor(fields, spec = null) {
    this.#isNew = !spec;
    for (const each of fields.filter(({ name }) => !spec || name !== "alias")) {
      const input = inputFor(each.schema, { isSecret: each.is_secret });
      input.write(spec?.[each.name]);
      this.#entries.set(each.name, { ...each, input, saved: input.text(), box: labelled(each, input) });
    }
    const entries = [...this.#entries.values()];
    const usual = USUAL.flatMap((name) => this.#entries.get(name) ?? []);
    const [set, rest] = [true, false].map((isSet) =>
      entries.filter((each) => !usual.includes(each) && Boolean(each.saved) === isSet),
    );
    const grid = (some) => h("div.fields", {}, ...some.map((each) => each.box));
    const others = field("Any other fields of a model, as JSON", this.#extra.element);
    this.element = h(
      "div.stack",
      {},
      grid([...usual, ...set]),
      this.#gpus,
      h("details", {}, h("summary", {}, "More fields"), h("div.stack", {}, grid(rest), others)),
    );
    this.#draw();
    usual.find((each) => !each.box.hidden).input.element.autofocus = true;
  }

  /** The fields that differ from the saved spec, with null for a default. Throws if one cannot be read. */
  changes() {
    const edited = [...this.#entries.values()].filter((each) => each.input.text() !== each.saved);
    const changes = Object.fromEntries(edited.map((each) => [each.name, parsed(each.title, each.input)]));
    if (this.#isNew && this.#text("model_name")) changes.alias ??= aliasFor(this.#text("model_name"));
    if (isPath(changes.model_name ?? "")) {
      changes.model_path = changes.model_name;
      changes.model_name = null;
    }
    const extra = parsed("Any other fields", this.#extra) ?? {};
    if (extra.constructor !== Object) throw new Error("Any other fields: write a JSON object, in { }.");
    return { ...changes, ...extra };
  }

  /**
   * @param {Parameters<typeof formDialog>[0]} options
   * @param {Content} [above]
   */
  openIn(options, above) {
    this.element.oninput = () => this.highlight(null);
    whileOpen(formDialog(options, above, this.element), () => this.#draw());
  }

  /** Marks the GPUs that a plan has chosen. */
  highlight(plan) {
    this.#plan = plan;
    this.#automaticEngine = plan?.engine ?? this.#automaticEngine;
    this.#draw();
  }

  /** A field that the engine does not take is hidden, unless it holds something that has to be cleared. */
  #draw() {
    const engine = this.#text("engine") || this.#automaticEngine || this.#entries.get("engine").schema.enum[0];
    for (const { name, engines, input, box } of this.#entries.values()) {
      const applies =
        engines.includes(engine) && (!name.startsWith("fake_") || this.#text("fake")) && !this.#isRuledOut(name);
      box.hidden = !applies && !input.text() && !box.contains(document.activeElement);
    }
    if (this.#isNew) this.#entries.get("alias").input.element.placeholder = aliasFor(this.#text("model_name"));
    this.#gpus.hidden = this.#entries.get("gpu_id").box.hidden;
    const pin = { worker: this.#text("worker_id"), gpus: this.#text("gpu_id").match(/\d+/g)?.map(Number) ?? [] };
    patch(
      this.#picker,
      gpuChoices(pin, this.#plan, (chosen) => this.#pin(chosen)),
    );
  }

  #isRuledOut(name) {
    const isLocal = this.#text("model_path") || isPath(this.#text("model_name"));
    return name === "revision" && Boolean(isLocal);
  }

  #pin({ worker, gpus }) {
    this.#entries.get("worker_id").input.write(worker);
    this.#entries.get("gpu_id").input.write(gpus.join(",") || null);
    this.element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  #text(name) {
    return this.#entries.get(name).input.text();
  }
}

function parsed(title, input) {
  try {
    return input.read();
  } catch (error) {
    throw new Error(`${title}: ${error.message}.`);
  }
}

function labelled({ name, title, schema }, input) {
  // A description marks code with backticks.
  const words = (schema.description ?? "").split("`").map((text, place) => (place % 2 ? h("code", {}, text) : text));
  const hint = [h("code.key", {}, name), " ", words, input.format && ` ${input.format}`];
  if (input.isTick) return h("div.field", {}, tick(title, input.element), h("small", {}, hint));
  if (!input.isGroup) return field(title, input.element, hint);
  return h("fieldset.wide", {}, h("legend", {}, title, " ", h("small", {}, hint)), input.element);
}
