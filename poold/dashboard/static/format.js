// Figures as people read them.

export const GIB = 2 ** 30;

export const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);

export const number = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

export const gib = (bytes) => `${number(bytes / GIB, 1)} GiB`;

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 90) return `${number(seconds, seconds < 10 ? 1 : 0)} s`;
  return seconds < 5400 ? `${number(seconds / 60)} min` : `${number(seconds / 3600, 1)} h`;
}

export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");

/** In UTC, as usage and expiry are. */
export const day = (time) => (time < 253402300800 ? new Date(time * 1000).toISOString().slice(0, 10) : "after 9999");

export const deviceName = (index) => (index < 0 ? "RAM" : `GPU ${index}`);
