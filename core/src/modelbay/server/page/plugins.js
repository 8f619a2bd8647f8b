/** The panel that shows whether each installed plugin works. */

import { request } from "./api.js";
import { byId, element, messageOf } from "./dom.js";

/**
 * @param {object} plugin
 * @param {string} plugin.name
 * @param {string} plugin.version
 * @param {string} plugin.status
 * @param {string[]} plugin.model_types
 * @param {string | null} plugin.error
 */
function listItem({ name, version, status, model_types, error }) {
  const verdict = element("strong", status === "ok" ? "" : "bad", status);
  const detail = element("div", "note", error ?? model_types.join(", "));
  return element("li", "", `${name} ${version}: `, verdict, detail);
}

export function setUpPlugins() {
  const list = byId("plugins");
  list.ontoggle = async () => {
    if (!list.matches(":popover-open")) return;
    list.replaceChildren(element("li", "note", "Trying each plugin…"));
    try {
      const { plugins } = await (await request("plugins")).json();
      list.replaceChildren(...plugins.map(listItem));
    } catch (error) {
      list.replaceChildren(element("li", "bad", messageOf(error)));
    }
  };
}
