/** What the browser keeps: chats in IndexedDB, which has room for pictures, and small values. */

/**
 * `revision` counts the saves of a chat, so that a tab notices when another has saved it.
 * @typedef {{id: string, title: string, updated: number, revision: number}} Summary
 */

/** @type {Promise<IDBDatabase> | undefined} */
let database;

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function openDatabase() {
  const request = indexedDB.open("modelbay", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("summaries", { keyPath: "id" });
    request.result.createObjectStore("files");
  };
  return resultOf(request);
}

/**
 * Runs `work` in one transaction, and resolves only once that is committed.
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(summaries: IDBObjectStore, files: IDBObjectStore) => Promise<T>} work
 */
async function transact(mode, work) {
  /** @type {IDBTransaction | undefined} */
  let pending;
  try {
    database ??= openDatabase();
    const transaction = (await database).transaction(["summaries", "files"], mode);
    pending = transaction;
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => {
        pending = undefined;
        reject(transaction.error);
      };
    });
    const working = work(transaction.objectStore("summaries"), transaction.objectStore("files"));
    return (await Promise.all([working, committed]))[0];
  } catch (error) {
    if (pending && !pending.error) pending.abort();
    database = undefined; // The browser may have closed it, as when the site's data is cleared.
    throw error;
  }
}

/** @returns {Promise<Summary[]>} */
export function listChats() {
  return transact("readonly", (summaries) => resultOf(summaries.getAll()));
}

/**
 * @param {string} id
 * @returns {Promise<[Summary | undefined, unknown]>}
 */
export function readChat(id) {
  return transact("readonly", (summaries, files) =>
    Promise.all([resultOf(summaries.get(id)), resultOf(files.get(id))]),
  );
}

/**
 * Writes nothing, and returns false, if the stored chat is not the revision before this one.
 * @param {Summary} summary
 * @param {object} file
 */
export function writeChat(summary, file) {
  return transact("readwrite", async (summaries, files) => {
    const stored = await resultOf(summaries.get(summary.id));
    if (stored && stored.revision !== summary.revision - 1) return false;
    files.put(file, summary.id);
    summaries.put(summary);
    return true;
  });
}

/** @param {string} id */
export function removeChat(id) {
  return transact("readwrite", async (summaries, files) => {
    summaries.delete(id);
    files.delete(id);
  });
}

/**
 * @param {"localStorage" | "sessionStorage"} place
 * @param {string} name
 */
export function recall(place, name) {
  try {
    return window[place].getItem(`modelbay.${name}`) ?? "";
  } catch {
    return "";
  }
}

/**
 * @param {"localStorage" | "sessionStorage"} place
 * @param {string} name
 * @param {string} value
 */
export function remember(place, name, value) {
  try {
    window[place].setItem(`modelbay.${name}`, value);
  } catch {
    // These values are conveniences: with storage blocked or full, they last until a reload.
  }
}
