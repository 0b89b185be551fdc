// What the visitor may do. This only tidies the page: the router checks every call.

import { adminKey, request } from "./api.js";

const RANKS = ["viewer", "operator", "admin"];

/** Whoever sees the pool without a role does so because it has no admin key. */
export const me = { name: null, role: "admin" };

export const may = (role) => RANKS.indexOf(me.role) >= RANKS.indexOf(role);

export async function learnRole() {
  if (me.name || !adminKey.get()) return;
  const { name, role } = await (await request("GET", "v1/me")).json();
  if (RANKS.includes(role)) Object.assign(me, { name, role });
}

export const forgetRole = () => Object.assign(me, { name: null, role: "admin" });
