// The images that go with the next message.

import { h, patch } from "../core/dom.js";
import { toast } from "../ui/dialogs.js";
import { button } from "../ui/widgets.js";

/** How a file of each type begins. Its name proves nothing. */
const SIGNATURES = {
  "image/png": /^.PNG/s,
  "image/jpeg": /^\xff\xd8/,
  "image/webp": /^RIFF.{4}WEBP/s,
  "image/gif": /^GIF8/,
};
// Every later request carries the image again, and the browser stores only 5 MB.
const UNCHANGED_BYTES = 2 ** 20;
const LONGEST_SIDE = 2048;

/** @type {(blob: Blob) => Promise<string>} */
const dataUrlOf = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });

/** @param {File} file */
async function imageOf(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  const type = Object.keys(SIGNATURES).find((each) => SIGNATURES[each].test(start));
  if (!type) throw new Error(`${file.name} is no PNG, JPEG, WebP or GIF image.`);
  const picture = await createImageBitmap(file).catch(() => Promise.reject(new Error(`${file.name} is damaged.`)));
  return file.size > UNCHANGED_BYTES ? shrunk(picture) : dataUrlOf(new Blob([file], { type }));
}

/** @param {ImageBitmap} picture */
function shrunk(picture) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(picture.width, picture.height));
  const [width, height] = [picture.width, picture.height].map((side) => Math.ceil(side * scale));
  const canvas = h("canvas", { width, height });
  const pen = canvas.getContext("2d");
  // JPEG would turn what is transparent black.
  pen.fillStyle = "white";
  pen.fillRect(0, 0, width, height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(picture, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.85);
}

export class Attachments {
  element = h("div.row.attachments");
  chooser = h("input", {
    type: "file",
    accept: Object.keys(SIGNATURES).join(","),
    multiple: true,
    hidden: true,
    "aria-label": "Image files",
  });
  #images = [];

  constructor() {
    this.chooser.onchange = async () => {
      await this.add([...this.chooser.files]);
      this.chooser.value = "";
    };
  }

  /** @param {File[]} files */
  async add(files) {
    for (const file of files) {
      await imageOf(file).then(
        (url) => this.set([...this.#images, url]),
        ({ message }) => toast(message, "bad"),
      );
    }
  }

  get images() {
    return this.#images;
  }

  /** @param {string[]} images */
  set(images) {
    this.#images = images;
    const chip = (src, place) =>
      button([h("img", { src, alt: "" }), "✕"], () => this.set(this.#images.toSpliced(place, 1)), {
        "aria-label": `Remove image ${place + 1}`,
      });
    patch(this.element, images.map(chip));
  }
}
