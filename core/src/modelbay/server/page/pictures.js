/** Pictures: reading a file into a form that the server takes, and showing some before sending. */

import { button, element } from "./dom.js";

const SERVER_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const MAX_SIDE = 4096;
const MAX_BYTES = 8 << 20;

/**
 * A data URI. The picture is decoded here, since a damaged one would make every later request fail.
 * @param {File} file
 * @returns {Promise<string>}
 */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} cannot be read as a picture. Use a JPEG, PNG, WebP or GIF file.`);
  });
  try {
    const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
    const usable = scale === 1 && file.size <= MAX_BYTES && SERVER_TYPES.includes(file.type);
    return usable ? await dataUri(file) : asJpeg(bitmap, scale);
  } finally {
    bitmap.close();
  }
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function dataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

/**
 * @param {ImageBitmap} bitmap
 * @param {number} scale
 */
function asJpeg(bitmap, scale) {
  const canvas = element("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.fillStyle = "white"; // JPEG has no transparency, which would otherwise turn black.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

/** @param {string} url */
export function picture(url) {
  return Object.assign(new Image(), { src: url, alt: "An attached picture" });
}

/** The pictures of a message that is being written. A click removes one. */
export class Attachments {
  /** @type {string[]} */
  urls = [];

  /**
   * @param {HTMLElement} node
   * @param {() => void} [afterChange]
   */
  constructor(node, afterChange) {
    this.node = node;
    this.afterChange = afterChange;
  }

  /** @param {string[]} urls */
  set(urls) {
    this.urls = urls;
    const buttons = urls.map((url, index) => {
      const node = button("", () => this.set(urls.toSpliced(index, 1)), "");
      node.ariaLabel = node.title = "Remove this picture";
      node.append(picture(url));
      return node;
    });
    this.node.replaceChildren(...buttons);
    this.afterChange?.();
  }
}
