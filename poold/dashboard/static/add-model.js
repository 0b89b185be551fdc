// The dialog that adds a model, and shows beforehand where it would go.

import { admin } from "./api.js";
import { h, patch } from "./dom.js";
import { deviceName, gib } from "./format.js";
import { memoryBar, residentsOf } from "./hosts.js";
import { pool, refresh, watch } from "./pool.js";
import { button, dialog, field, form, note, tick, toast } from "./widgets.js";

// A plan may ask the Hub about the model, so it waits for a pause in the typing.
const PAUSE_MS = 500;

export function addModel() {
  const inputs = makeInputs();
  const [picker, preview] = [h("div.picker"), h("div.preview", { role: "status", "aria-label": "Plan" })];
  let pin = { worker: null, gpus: [] };
  let plan = null;
  let pause;
  let latest = 0;

  function toggle(worker, index) {
    const kept = pin.worker === worker ? pin.gpus : [];
    const gpus = kept.includes(index) ? kept.filter((each) => each !== index) : [...kept, index];
    pin = { worker: gpus.length ? worker : null, gpus };
    changed();
  }

  function changed() {
    inputs.alias.placeholder = aliasFor(inputs.source.value.trim());
    plan = null;
    latest++;
    clearTimeout(pause);
    const named = inputs.source.value.trim() || inputs.alias.value.trim();
    if (named) pause = setTimeout(() => ask("plan", showPlan), PAUSE_MS);
    patch(preview, note(named ? "Planning…" : "Name a model to see where it would go.", "off"));
    drawPicker();
  }

  async function ask(verb, then) {
    clearTimeout(pause);
    const turn = ++latest;
    try {
      then(await admin("POST", `models/${verb}`, specOf(inputs, pin)), turn);
    } catch (error) {
      if (turn === latest) patch(preview, note(error.message));
    }
  }

  function showPlan(reply, turn) {
    if (turn !== latest) return;
    plan = reply;
    const verdicts = plan.verdicts.map((each) =>
      h("li", {}, h("b", {}, each.worker_id, " ", each.device), " ", each.reason),
    );
    const warnings = plan.warnings.map((each) => note(each, "warn"));
    patch(preview, note(plan.reason, plan.fits ? "good" : "warn"), warnings, h("ul", {}, verdicts));
    drawPicker();
  }

  function added(model) {
    toast(`${model.alias} is added.`);
    for (const warning of model.warnings) toast(warning, "warn");
    shown.close();
    refresh();
  }

  const drawPicker = () => patch(picker, choices(pin, plan, toggle));
  const fields = form(
    () => ask("register", added),
    layout(inputs, picker),
    preview,
    footer(() => shown.close()),
  );
  fields.oninput = changed;
  const shown = dialog("Add a model", fields);
  shown.addEventListener("close", watch(drawPicker));
  shown.addEventListener("close", () => clearTimeout(pause));
  changed();
}

function makeInputs() {
  const amount = (placeholder, props) => h("input", { type: "number", min: 0, placeholder, ...props });
  const box = () => h("input", { type: "checkbox" });
  return {
    source: h("input", { autofocus: true, spellcheck: "false", placeholder: "Qwen/Qwen2.5-7B-Instruct" }),
    alias: h("input", { spellcheck: "false" }),
    numbers: {
      memory_gib: amount("from its files", { step: "any" }),
      max_model_len: amount("the model's own"),
      min_replicas: amount("1"),
      max_replicas: amount("as the fewest"),
    },
    flags: { always_on: box(), exclusive: box(), fake: box() },
    more: h("textarea.code", {
      rows: 3,
      spellcheck: "false",
      placeholder: '{"max_replicas": 2, "priority": 1}',
    }),
  };
}

const layout = ({ source, alias, numbers, flags, more }, picker) => [
  h(
    "div.fields",
    {},
    field("Model", source, "A Hugging Face id, or a path on the worker"),
    field("Alias", alias, "The name that clients send"),
  ),
  h(
    "div.fields.short",
    {},
    field("GiB on each GPU", numbers.memory_gib),
    field("Context length", numbers.max_model_len),
    field("Fewest replicas", numbers.min_replicas),
    field("Most replicas", numbers.max_replicas),
  ),
  h(
    "div.row",
    {},
    tick("Always on", flags.always_on),
    tick("Exclusive GPUs", flags.exclusive),
    tick("Fake engine", flags.fake),
  ),
  h("fieldset", {}, h("legend", {}, "GPUs ", h("small", {}, "Pick none, and poold chooses")), picker),
  h("details", {}, h("summary", {}, "More fields"), field("Any other fields of a model, as JSON", more)),
];

const footer = (cancel) => h("footer", {}, button("Cancel", cancel), h("button.primary", {}, "Add"));

function choices(pin, plan, toggle) {
  const choice = (worker, device) => {
    const { worker_id: id } = worker;
    const name = `${id} ${deviceName(device.index)}`;
    const planned = plan?.worker_id === id && plan.allocation.devices.includes(device.index);
    const size = planned ? `would take ${gib(plan.allocation.fraction * device.total_bytes)}` : gib(device.total_bytes);
    const label = [
      h("span.row.apart", {}, h("b", {}, name), h("small", {}, size)),
      memoryBar(device, residentsOf(worker, device)),
    ];
    const pressed = String(pin.worker === id && pin.gpus.includes(device.index));
    return button(label, () => toggle(id, device.index), {
      key: name,
      class: planned && "planned",
      "aria-label": name,
      "aria-pressed": pressed,
    });
  };
  const open = pool.workers.filter((worker) => worker.status === "ACTIVE");
  return open.map((worker) => worker.gpu_info.map((device) => choice(worker, device)));
}

const isPath = (source) => /^[/~]/.test(source);

const aliasFor = (source) =>
  isPath(source) ? (source.split("/").findLast(Boolean) ?? "").replace(/[^\w.:@+-]/g, "-") : source;

function specOf(inputs, pin) {
  const source = inputs.source.value.trim();
  const spec = { alias: inputs.alias.value.trim() || aliasFor(source) };
  if (source) spec[isPath(source) ? "model_path" : "model_name"] = source;
  for (const [name, input] of Object.entries(inputs.numbers)) if (input.value) spec[name] = input.valueAsNumber;
  for (const [name, input] of Object.entries(inputs.flags)) spec[name] = input.checked;
  if (pin.worker) spec.worker_id = pin.worker;
  // A host without GPUs is chosen by its name alone.
  if (pin.gpus.some((index) => index >= 0)) spec.gpu_id = pin.gpus;
  return { ...spec, ...moreFields(inputs.more.value) };
}

function moreFields(text) {
  try {
    const fields = JSON.parse(text.trim() || "{}");
    if (fields?.constructor === Object) return fields;
  } catch (error) {
    throw new Error(`More fields: ${error.message}.`);
  }
  throw new Error("More fields: write a JSON object, in { }.");
}
