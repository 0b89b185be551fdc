// The images that go with the next message.

import { h, patch } from "../core/dom.js";
import { toast } from "../ui/dialogs.js";
import { button } from "../ui/widgets.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const LARGEST_MIB = 10;

const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: () => reject(reader.error),
    });
    reader.readAsDataURL(file);
  });

export class Attachments {
  element = h("div.row.attachments");
  chooser = h("input", {
    type: "file",
    accept: TYPES.join(","),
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

  async add(files) {
    for (const file of files) {
      if (!TYPES.includes(file.type)) toast(`${file.name} is no PNG, JPEG, WebP or GIF image.`, "bad");
      else if (file.size > LARGEST_MIB * 2 ** 20) toast(`${file.name} is larger than ${LARGEST_MIB} MiB.`, "bad");
      else
        await dataUrlOf(file).then(
          (url) => this.set([...this.#images, url]),
          ({ message }) => toast(message, "bad"),
        );
    }
  }

  get images() {
    return this.#images;
  }

  set(images) {
    this.#images = images;
    const chip = (src, place) =>
      button([h("img", { src, alt: "" }), "✕"], () => this.set(this.#images.toSpliced(place, 1)), {
        "aria-label": `Remove image ${place + 1}`,
      });
    patch(this.element, images.map(chip));
  }
}
