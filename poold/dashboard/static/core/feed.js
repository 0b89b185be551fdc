// Data of one page that is loaded again and again. The frame says so whenever a feed of the page is not live.

import { pool, redraw } from "./pool.js";

const feeds = new Set();

export const failingFeed = () => [...feeds].find((feed) => feed.error);

export const pollFeeds = () => {
  for (const feed of feeds) feed.poll();
};

export const dropFeeds = () => feeds.clear();

/** After a change, which any feed may show. */
export const reloadFeeds = () => Promise.all([...feeds].map((feed) => feed.reload()));

export class Feed {
  /** Null until the first answer. */
  data = null;
  error = null;
  /** When `data` was true. */
  asOf = null;
  #load;
  #everyS;
  #subject;
  #asked;
  #loaded;
  #dueAt = 0;
  #turn = 0;

  /**
   * `load(subject, previous)` gets the last data if that is about the same subject. A new subject is loaded at once,
   * and a null one is not loaded. `everyS` may be a function.
   * @param {(subject: any, previous: any) => Promise<any>} load
   * @param {{ everyS?: number | (() => number), subject?: () => unknown }} [options]
   */
  constructor(load, { everyS = 2, subject = () => true } = {}) {
    this.#load = load;
    this.#everyS = typeof everyS === "function" ? everyS : () => everyS;
    this.#subject = subject;
    feeds.add(this);
  }

  drop() {
    feeds.delete(this);
  }

  poll() {
    if (this.#asked !== JSON.stringify(this.#subject()) || performance.now() >= this.#dueAt) this.reload();
  }

  async reload() {
    const [turn, subject] = [++this.#turn, this.#subject()];
    const asked = JSON.stringify(subject);
    this.#asked = asked;
    this.#dueAt = Infinity;
    let news;
    try {
      const previous = asked === this.#loaded && !this.error ? this.data : null;
      news = { data: subject === null ? null : await this.#load(subject, previous), error: null, asOf: pool.now };
    } catch (error) {
      news = { error, ...(asked !== this.#loaded && { data: null, asOf: null }) };
    }
    if (turn !== this.#turn) return;
    Object.assign(this, news);
    this.#loaded = asked;
    // A little early, since feeds are polled together with the pool.
    this.#dueAt = performance.now() + 1000 * (this.error ? 1 : this.#everyS()) - 200;
    redraw();
  }
}
