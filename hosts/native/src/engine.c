/* The functions of modelbay.h. Each calls the script's function of the same purpose. */
#include "engine.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tvm/runtime/c_backend_api.h>
#include <unistd.h>

enum { MOST_THREADS = 256, STACK_BYTES = 256 << 10 };

/* Engines open one at a time, since a library finds its thread pool in a process-wide table. */
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;

static modelbay_status report(char **error, modelbay_status status, const char *message) {
  if (error) *error = status == MODELBAY_OK ? NULL : strdup(message ? message : "Out of memory.");
  return status;
}

/* As `report`, with a JavaScript value as the message, which it frees. */
static modelbay_status report_value(JSContext *context, char **error, modelbay_status status,
                                    JSValue message) {
  const char *text = JS_ToCString(context, message);
  report(error, status, text);
  JS_FreeCString(context, text);
  JS_FreeValue(context, message);
  return status;
}

/* QuickJS replaces bytes that are not UTF-8, so such a text does not come back the same. */
static bool is_utf8(JSContext *context, const char *text) {
  JSValue string = JS_NewString(context, text);
  const char *back = JS_ToCString(context, string);
  bool same = back && !strcmp(text, back);
  JS_FreeCString(context, back);
  JS_FreeValue(context, string);
  return same;
}

/* The script's functions resolve to null, or to a status and a message. */
static modelbay_status call_script(modelbay_engine *engine, const char *name, const char *text,
                                   int number, char **error) {
  JSContext *context = engine->context;
  JS_UpdateStackTop(engine->runtime); /* The last call may have been another thread's. */
  if (!is_utf8(context, text)) {
    return report(error, MODELBAY_BAD_REQUEST, "A request or a path must be UTF-8. Convert it.");
  }
  JSValue global = JS_GetGlobalObject(context);
  JSValue function = JS_GetPropertyStr(context, global, name);
  JSValue arguments[] = {JS_NewString(context, text), JS_NewInt32(context, number)};
  JSValue promise = JS_Call(context, function, global, 2, arguments);
  JSContext *ran = NULL;
  while (JS_ExecutePendingJob(engine->runtime, &ran) > 0) {
  }

  modelbay_status status = MODELBAY_FAILED;
  JSValue outcome = JS_PromiseResult(context, promise);
  if (JS_IsException(promise) || JS_PromiseState(context, promise) != JS_PROMISE_FULFILLED) {
    report_value(context, error, status, JS_GetException(context));
  } else if (JS_IsNull(outcome)) {
    status = report(error, MODELBAY_OK, NULL);
  } else {
    status = JS_VALUE_GET_INT(JS_GetPropertyUint32(context, outcome, 0));
    report_value(context, error, status, JS_GetPropertyUint32(context, outcome, 1));
  }
  JSValue owned[] = {outcome, promise, arguments[0], function, global};
  for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) JS_FreeValue(context, owned[i]);
  return status;
}

#ifdef __linux__
/* The cores that a container's CPU quota pays for. More threads would only be throttled. */
static int cores_in_quota(void) {
  char line[64] = "";
  FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (!file) return MOST_THREADS;
  char *rest = fgets(line, sizeof line, file);
  fclose(file);
  long quota = strtol(line, &rest, 10); /* 0 for "max". */
  long period = strtol(rest, NULL, 10);
  return quota > 0 && period > 0 ? (int)((quota + period - 1) / period) : MOST_THREADS;
}
#endif

static int usable_cores(void) {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
    int quota = cores_in_quota();
    return CPU_COUNT(&cores) < quota ? CPU_COUNT(&cores) : quota;
  }
#endif
  return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

/* A model's library names TVM's functions but not their files, so it finds only global symbols.
 * TVM's are local if the application has loaded libmodelbay by dlopen, so this promotes them. */
static void make_global(const void *symbol) {
  Dl_info library;
  if (dladdr(symbol, &library)) dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
}

static modelbay_status start(modelbay_engine *engine, const char *folder, int threads,
                             char **error) {
  make_global((const void *)TVMFFIFunctionCall);
  make_global((const void *)TVMBackendAllocWorkspace);
  engine->runtime = JS_NewRuntime();
  if (!engine->runtime) return report(error, MODELBAY_FAILED, NULL);
  JS_SetMaxStackSize(engine->runtime, STACK_BYTES); /* Apple's threads have only twice that. */
  JSContext *context = JS_NewContext(engine->runtime);
  if (!context) return report(error, MODELBAY_FAILED, NULL);
  engine->context = context;
  JS_SetContextOpaque(context, engine);
  if (!add_host(context)) return report(error, MODELBAY_FAILED, NULL);
  JSValue result = JS_Eval(context, (const char *)modelbay_script, modelbay_script_size,
                           "modelbay.js", JS_EVAL_TYPE_GLOBAL);
  if (JS_IsException(result)) {
    return report_value(context, error, MODELBAY_FAILED, JS_GetException(context));
  }
  JS_FreeValue(context, result);
  return call_script(engine, "open", folder, threads, error);
}

modelbay_status modelbay_open(const char *folder, int threads, modelbay_engine **engine,
                              char **error) {
  if (engine) *engine = NULL;
  if (!folder || !engine || threads < 0 || threads > MOST_THREADS) {
    return report(error, MODELBAY_BAD_REQUEST,
                  "Give a folder, from 0 to 256 threads, and a place for the engine.");
  }
  modelbay_engine *made = calloc(1, sizeof *made);
  if (!made) return report(error, MODELBAY_FAILED, NULL);
  if (threads == 0) threads = usable_cores();
  pthread_mutex_lock(&opening);
  modelbay_status status =
      start(made, folder, threads < MOST_THREADS ? threads : MOST_THREADS, error);
  pthread_mutex_unlock(&opening);
  if (status == MODELBAY_OK) {
    *engine = made;
  } else {
    modelbay_close(made);
  }
  return status;
}

modelbay_status modelbay_chat(modelbay_engine *engine, const char *request,
                              modelbay_callback callback, void *user, char **error) {
  if (!engine || !request || !callback) {
    return report(error, MODELBAY_BAD_REQUEST, "Give an engine, a request and a callback.");
  }
  if (atomic_exchange(&engine->busy, true)) {
    return report(error, MODELBAY_BUSY, "A reply is under way. Wait for it, or stop it.");
  }
  engine->stopped = false;
  engine->callback = callback;
  engine->user = user;
  modelbay_status status = call_script(engine, "answer", request, 0, error);
  engine->busy = false;
  return status;
}

void modelbay_stop(modelbay_engine *engine) {
  if (engine) engine->stopped = true;
}

void modelbay_close(modelbay_engine *engine) {
  if (!engine) return;
  if (engine->workers) call_script(engine, "close", "", 0, NULL);
  for (worker *each = engine->workers, *next; each; each = next) {
    next = each->next;
    pthread_join(each->thread, NULL);
    TVMFFIObjectDecRef(each->function);
    free(each);
  }
  if (engine->context) JS_FreeContext(engine->context);
  if (engine->runtime) JS_FreeRuntime(engine->runtime);
  for (mapping *each = engine->mappings, *next; each; each = next) {
    next = each->next;
    munmap(each->address, each->size);
    free(each);
  }
  free(engine);
}

void modelbay_free(char *error) { free(error); }
