// Calls to the router. Paths are relative, so that the page also works under a proxy's prefix.

const KEY = "poold.admin-key";

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** Whether the same call may succeed once the router or the manager is back. */
export const isOutage = (error) => error instanceof ApiError && (error.status === 0 || error.status >= 502);

/** For `catch`, where it is no fault that the subject is gone. */
export const nullIfGone = (error) => (error.status === 404 ? null : Promise.reject(error));

/** The key lasts as long as the tab. It is no cookie, so no other site can make the browser send it. */
export const adminKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
};

/**
 * @param {string} method
 * @param {string} path
 * @param {{ body?: object, key?: string | null, signal?: AbortSignal }} [options]
 */
export async function request(method, path, { body, key = adminKey.get(), signal } = {}) {
  if (key && !/^[!-~]+$/.test(key)) throw new ApiError("A key is ASCII text without spaces.", 401);
  const isForm = body instanceof FormData;
  const headers = {
    ...(!isForm && { "Content-Type": "application/json" }),
    ...(key && { Authorization: `Bearer ${key}` }),
  };
  let reply;
  try {
    reply = await fetch(path, {
      method,
      headers,
      signal,
      cache: "no-store",
      body: isForm ? body : JSON.stringify(body),
    });
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError("The router does not answer.");
  }
  if (reply.ok) return reply;
  const failure = await reply.json().catch(() => null);
  throw new ApiError(failure?.error?.message ?? `The router answered ${reply.status}.`, reply.status);
}

/** @type {(method: string, path: string, body?: object, signal?: AbortSignal) => Promise<any>} */
export const admin = async (method, path, body, signal) =>
  (await request(method, `admin/${path}`, { body, signal })).json();

/**
 * A route that is about the visitor.
 * @type {(method: string, path: string, body?: object) => Promise<any>}
 */
export const own = async (method, path, body) =>
  (await request(method, `v1/${path}`, { body, signal: AbortSignal.timeout(15_000) })).json();

/** Parameters without a value are left out. */
export const withQuery = (path, query) =>
  `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""))}`;

/** @type {(path: string, query?: object, timeoutS?: number) => Promise<any>} */
export const read = (path, query = {}, timeoutS = 15) =>
  admin("GET", withQuery(path, query), undefined, AbortSignal.timeout(1000 * timeoutS));

/** A plain link could not send the key. */
export async function download(path, filename) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await request("GET", path)).blob());
  link.download = filename;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** The lines of a reply, as they arrive. */
export async function* linesOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  try {
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      const lines = (unfinished + part.value).split(/\r?\n/);
      unfinished = lines.pop();
      yield* lines;
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** named`models/${alias}/wake` encodes each name, which may hold slashes. */
export const named = (parts, ...names) => String.raw(parts, ...names.map(encodeURIComponent));
