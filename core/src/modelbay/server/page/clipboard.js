/** The Copy buttons. */

import { button, element, notify } from "./dom.js";

/** @param {() => string} read */
export function copyButton(read) {
  const node = button("Copy", async () => {
    if (!(await copy(read())))
      return notify("The browser refused to copy. Select the text instead.");
    node.textContent = "Copied";
    setTimeout(() => node.replaceChildren("Copy"), 1500);
  });
  return node;
}

/** @param {string} text */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, only a page from localhost has the Clipboard API.
    const [focused, area] = [document.activeElement, element("textarea")];
    area.value = text;
    area.style.cssText = "position: fixed; opacity: 0";
    document.body.append(area);
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    if (focused instanceof HTMLElement) focused.focus();
    return copied;
  }
}
