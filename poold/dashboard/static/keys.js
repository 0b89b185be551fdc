// Lists, makes and revokes API keys.

import { admin, named, read } from "./api.js";
import { h, patch } from "./dom.js";
import { day, number } from "./format.js";
import { pool } from "./pool.js";
import { badge, button, card, confirmed, dialog, empty, field, form, note, table, toast } from "./widgets.js";

const HEADINGS = ["Name", "Key", "Models", "#Requests a minute", "#Tokens a minute", "#Priority", "Expires", "#"];

export function keysPage() {
  const body = h("div");

  async function load() {
    try {
      const { keys, warnings = [] } = await read("keys");
      const none = "No keys have been made. Once one has, every client needs a key, even if all are revoked, until an admin runs: poold keys open";
      patch(body, ...warnings.map((each) => note(each, "warn")), keys.length ? table(HEADINGS, keys.map(row)) : empty(none));
    } catch (error) {
      patch(body, note(error.message));
    }
  }

  async function revoke(name) {
    if (!(await confirmed("Revoke", name, "Clients that use it are refused from now on."))) return;
    await admin("DELETE", named`keys/${name}`).then(
      ({ message }) => toast(message),
      ({ message }) => toast(message, "bad"),
    );
    load();
  }

  const limit = (value) => (value ? number(value) : "no limit");
  const expiry = (time) => (time == null ? "never" : time < pool.now ? badge("expired", "bad") : day(time));
  const row = (key) => [
    h("b", {}, key.name),
    h("code", {}, `…${key.hint}`),
    key.models?.join(", ") ?? "all",
    limit(key.rpm),
    limit(key.tpm),
    key.priority,
    expiry(key.expires_at),
    button("Revoke", () => revoke(key.name), { "aria-label": `Revoke ${key.name}` }),
  ];

  load();
  return {
    element: card(
      "API keys",
      button("New key", () => makeKey(load), { class: "primary" }),
      body,
    ),
  };
}

function makeKey(then) {
  const name = h("input", { required: true, autofocus: true, spellcheck: "false" });
  const models = h("input", { placeholder: "all", spellcheck: "false" });
  const expires = h("input", { type: "date" });
  const limit = () => h("input", { type: "number", min: 1, placeholder: "no limit" });
  const numbers = { rpm: limit(), tpm: limit(), priority: h("input", { type: "number", placeholder: "0" }) };
  const trouble = h("div", { role: "alert" });

  async function submit() {
    const allowed = models.value.split(/[\s,]+/).filter(Boolean);
    const spec = {
      name: name.value.trim(),
      models: allowed.length ? allowed : null,
      expires_at: expires.value || null,
    };
    for (const [key, input] of Object.entries(numbers)) if (input.value) spec[key] = input.valueAsNumber;
    try {
      const made = await admin("POST", "keys", spec);
      shown.close();
      reveal(made);
      then();
    } catch (error) {
      patch(trouble, note(error.message));
    }
  }

  const fields = form(
    submit,
    h(
      "div.fields",
      {},
      field("Name", name, "Usage is counted under it"),
      field("Models", models, "Separated by commas"),
    ),
    h(
      "div.fields.short",
      {},
      field("Requests a minute", numbers.rpm),
      field("Tokens a minute", numbers.tpm),
      field("Priority", numbers.priority),
      field("Expires (00:00 UTC)", expires),
    ),
    trouble,
    h(
      "footer",
      {},
      button("Cancel", () => shown.close()),
      h("button.primary", {}, "Create"),
    ),
  );
  const shown = dialog("New API key", fields);
}

function reveal({ name, key, warnings }) {
  const secret = h("input.code", { readonly: true, value: key, "aria-label": "The new key" });
  async function copy() {
    secret.select();
    // The clipboard API exists only on HTTPS and localhost.
    const copied = await (navigator.clipboard?.writeText(key).then(
      () => true,
      () => false,
    ) ?? document.execCommand("copy"));
    toast(copied ? "Copied." : "The browser refused. Copy it by hand.", copied ? "good" : "warn");
  }
  const buttons = [button("Done", () => shown.close()), button("Copy", copy, { class: "primary" })];
  const shown = dialog(
    `The key for ${name}`,
    h("p", {}, "Copy it now. poold keeps only its hash."),
    secret,
    ...warnings.map((each) => note(each, "warn")),
    h("footer", {}, buttons),
  );
  secret.select();
}
