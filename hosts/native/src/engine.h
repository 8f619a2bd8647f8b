/* An engine is a QuickJS interpreter that runs the chat loop of hosts/js. */
#ifndef MODELBAY_ENGINE_H
#define MODELBAY_ENGINE_H

#include <pthread.h>
#include <quickjs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <tvm/ffi/c_api.h>

#include "modelbay.h"

typedef struct mapping {
  void *address;
  size_t size;
  struct mapping *next;
} mapping;

typedef struct worker {
  pthread_t thread;
  TVMFFIObjectHandle function;
  TVMFFIAny arguments[2];
  struct worker *next;
} worker;

struct modelbay_engine {
  JSRuntime *runtime;
  JSContext *context;
  mapping *mappings;
  worker *workers;
  atomic_bool busy;
  atomic_bool stopped;
  modelbay_callback callback;
  void *user;
};

/* Gives the script its global `host`, which hosts/js/src/native/host.ts describes. */
bool add_host(JSContext *context);

/* The bundled script of hosts/js, zero-terminated. CMake generates both definitions. */
extern const unsigned char modelbay_script[];
extern const size_t modelbay_script_size;

#endif
