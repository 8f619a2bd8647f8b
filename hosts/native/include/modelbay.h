/* Runs a bundle from `modelbay package`, behind OpenAI's chat interface. It needs no Python. */
#ifndef MODELBAY_H
#define MODELBAY_H

#ifdef __cplusplus
extern "C" {
#endif

#define MODELBAY_API __attribute__((visibility("default")))

/* A model, and the state of one conversation. Any thread may use it, one call at a time. */
typedef struct modelbay_engine modelbay_engine;

typedef enum {
  MODELBAY_OK = 0,
  MODELBAY_BAD_REQUEST = 1,
  MODELBAY_BAD_BUNDLE = 2,
  MODELBAY_FAILED = 3, /* The device failed, or memory ran out. */
  MODELBAY_BUSY = 4,   /* Another call of modelbay_chat is under way. */
} modelbay_status;

/* Takes a chunk, or the whole reply, as UTF-8 JSON that lasts until it returns. It runs on the
 * thread that called modelbay_chat. After it has returned anything but 0, the reply is stopped
 * and it is not called again. */
typedef int (*modelbay_callback)(const char *json, void *user);

/* Where a function takes `error`, that may be NULL. Otherwise it is set to NULL, or on a failure
 * to a message that names the cause and that the caller gives to modelbay_free. */

/* Checks and loads the bundle in `folder`. With 0 `threads`, it uses every core. A bundle holds
 * machine code, so open only one that you trust. */
MODELBAY_API modelbay_status modelbay_open(const char *folder, int threads,
                                           modelbay_engine **engine, char **error);

/* Answers a chat request, given as UTF-8 JSON, and returns when the reply has ended. With
 * "stream": true the callback gets each chunk; else it is called once. */
MODELBAY_API modelbay_status modelbay_chat(modelbay_engine *engine, const char *request,
                                           modelbay_callback callback, void *user, char **error);

/* Ends the reply that is under way, with the finish_reason "abort". It may be called at any time
 * before modelbay_close, from any thread. */
MODELBAY_API void modelbay_stop(modelbay_engine *engine);

/* No other call on this engine may be under way. NULL is ignored. */
MODELBAY_API void modelbay_close(modelbay_engine *engine);

MODELBAY_API void modelbay_free(char *error);

#ifdef __cplusplus
}
#endif

#endif
