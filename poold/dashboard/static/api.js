// Calls to the router. Paths are relative, so that the page also works under a proxy's prefix.

const KEY = "poold.admin-key";

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** The key lasts as long as the tab. It is no cookie, so no other site can make the browser send it. */
export const adminKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
};

export async function request(method, path, { body, key = adminKey.get(), signal } = {}) {
  if (key && !/^[!-~]+$/.test(key)) throw new ApiError("A key is ASCII text without spaces.", 401);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  let reply;
  try {
    reply = await fetch(path, { method, headers, signal, cache: "no-store", body: body && JSON.stringify(body) });
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError("The router does not answer.");
  }
  if (reply.ok) return reply;
  const failure = await reply.json().catch(() => null);
  throw new ApiError(failure?.error?.message ?? `The router answered ${reply.status}.`, reply.status);
}

export const admin = async (method, path, body) => (await request(method, `admin/${path}`, { body })).json();

export async function read(path, query = {}) {
  const signal = AbortSignal.timeout(15000);
  return (await request("GET", `admin/${path}?${new URLSearchParams(query)}`, { signal })).json();
}

/** named`models/${alias}/wake` encodes each name, which may hold slashes. */
export const named = (parts, ...names) => String.raw(parts, ...names.map(encodeURIComponent));
