// Whether what the page shows is current.

import { failingFeed } from "./feed.js";
import { moment } from "./format.js";
import { pool } from "./pool.js";

/** Null while the page is live. */
export function whyNotLive() {
  const { error, asOf } = pool.error ? { error: pool.error, asOf: pool.now } : (failingFeed() ?? {});
  return error ? `${error.message}${asOf ? ` This is the pool as of ${moment(asOf)}.` : ""}` : null;
}
