// The dialogs that make a key, change one, and show a new key's secret once.

import { admin, named } from "../core/api.js";
import { h } from "../core/dom.js";
import { day } from "../core/format.js";
import { copy, dialog, formDialog, report } from "../ui/dialogs.js";
import { button, field, setOptions, warnings } from "../ui/widgets.js";
import { amountIn, amountInput, budgetFields } from "./budgets.js";

/** Without a `key`, it makes one. */
export function keyDialog(teams, key) {
  const name = h("input", { required: true, autofocus: true, spellcheck: "false" });
  const placeholder = key?.models?.length === 0 ? "none" : "all";
  const models = h("input", { placeholder, spellcheck: "false", value: key?.models?.join(", ") });
  const expires = h("input", { type: "date", value: key?.expires_at != null && day(key.expires_at) });
  const [rpm, tpm] = [key?.rpm, key?.tpm].map((value) => amountInput(value, "no limit", { min: 1 }));
  const priority = amountInput(key?.priority || null, "0", { min: null });
  const [team, budget] = [h("select"), budgetFields(key?.budget)];
  setOptions(team, [...new Set(["", ...teams, key?.team ?? ""])], key?.team ?? "", "none");

  function values() {
    const allowed = models.value.split(/[\s,]+/).filter(Boolean);
    return {
      models: allowed.length ? allowed : null,
      team: team.value || null,
      rpm: amountIn(rpm),
      tpm: amountIn(tpm),
      priority: amountIn(priority) ?? 0,
      expires_at: expires.value || null,
      budget: budget.read(),
    };
  }

  const saved = values();

  async function create() {
    const made = await admin("POST", "keys", { name: name.value.trim(), ...values() });
    return () => reveal(made);
  }

  // Only what was edited is sent, so that another admin's change to a different field stays.
  async function save() {
    const edited = Object.entries(values()).filter(
      ([at, value]) => JSON.stringify(value) !== JSON.stringify(saved[at]),
    );
    const changed = await admin("PATCH", named`keys/${key.name}`, Object.fromEntries(edited));
    report(`The key ${key.name} is saved.`, changed.warnings);
  }

  formDialog(
    key
      ? { title: `Edit key ${key.name}`, verb: "Save", send: save }
      : { title: "New API key", verb: "Create", send: create },
    h(
      "div.fields",
      {},
      !key && field("Name", name, "Usage is counted under it."),
      field("Models", models, "Separate them by commas."),
      field("Team", team, "Its budget holds beside the key's own."),
    ),
    h(
      "div.fields.short",
      {},
      field("Requests a minute", rpm),
      field("Tokens a minute", tpm),
      field("Priority", priority),
      field("Expires (00:00 UTC)", expires),
    ),
    budget.element,
  );
}

function reveal(made) {
  const secret = h("input.code", { readonly: true, autofocus: true, value: made.key, "aria-label": "The new key" });
  const buttons = [button("Done", () => shown.close()), button("Copy", () => copy(secret), { class: "primary" })];
  const shown = dialog(
    `The key for ${made.name}`,
    h("p", {}, "Copy it now. poold keeps only its hash."),
    secret,
    warnings(made.warnings),
    h("footer", {}, buttons),
  );
  secret.select();
}
