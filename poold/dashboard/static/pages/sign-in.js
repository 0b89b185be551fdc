// Leads to the sign-in provider, or asks for a key with a role.

import { adminKey, withQuery } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { pool, refresh } from "../core/pool.js";
import { signIn } from "../core/roles.js";
import { card, field, form, note } from "../ui/widgets.js";

export function signInPage() {
  const key = h("input", { type: "password", required: true, autofocus: true, autocomplete: "current-password" });
  const trouble = h("div", { role: "alert" });

  function submit() {
    adminKey.set(key.value.trim());
    refresh();
  }

  function update() {
    if (!adminKey.get() || pool.error?.status !== 401) return;
    adminKey.forget();
    patch(trouble, note("That is not the admin key. Nor is it a viewer's, an operator's or an admin's."));
    key.select();
  }

  const hint = "admin_key under [router], or a viewer's or an operator's key. It is kept until this tab closes.";
  const fields = form(
    submit,
    field("Admin key", key, hint),
    trouble,
    h("button", { class: !signIn.isOffered && "primary" }, "Sign in"),
  );
  const href = withQuery("auth/login", { next: location.hash });
  const provider = signIn.isOffered && h("a.button.primary", { href }, "Sign in with your account");
  return { element: h("div.sign-in", {}, card("Sign in", [], h("div.stack", {}, provider, fields))), update };
}
