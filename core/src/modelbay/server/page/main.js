/**
 * The chat page. `state` holds what is shown; `chats`, `models` and `reply` change it; and `log`,
 * `composer`, `settings` and `sidebar` show it. The browser loads these modules as they are.
 */

import { setUpChats } from "./chats.js";
import { setUpComposer } from "./composer.js";
import { byId, notify } from "./dom.js";
import { setUpLog } from "./log.js";
import { setUpModels } from "./models.js";
import { setUpPlugins } from "./plugins.js";
import { setUpSettings } from "./settings.js";
import { setUpSidebar } from "./sidebar.js";

byId("dismiss").onclick = () => notify("");
setUpLog();
setUpComposer();
setUpSettings();
setUpSidebar();
setUpPlugins();
await setUpChats();
await setUpModels();
