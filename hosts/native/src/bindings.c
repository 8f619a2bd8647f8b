/* What the script cannot do itself: files, memory, threads, and calls into TVM. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "engine.h"

#if defined(__APPLE__)
#include <TargetConditionals.h>
#include <sys/sysctl.h>
#define SYSTEM (TARGET_OS_IPHONE ? "ios" : "darwin")
#elif defined(__ANDROID__)
#define SYSTEM "android"
#else
#define SYSTEM "linux"
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#define MACHINE "x86_64"
#else
#define MACHINE "aarch64"
#ifndef __APPLE__
#include <sys/auxv.h>
#endif
#endif

/* QuickJS gives each function at least as many arguments as it declares. */
#define BINDING(name) \
  static JSValue name(JSContext *context, JSValue self, int count, JSValue *given)

/* A JavaScript object that owns a TVMFFIAny. */
static JSClassID handle_class;

static void release(const TVMFFIAny *value) {
  if (value->type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(value->v_obj);
}

static void finalize_handle(JSRuntime *runtime, JSValue handle) {
  TVMFFIAny *value = JS_GetOpaque(handle, handle_class);
  if (value) release(value);
  free(value);
}

/* Wraps a TVM value for the script, and takes over its reference. */
static JSValue new_handle(JSContext *context, TVMFFIAny value) {
  if (value.type_index == kTVMFFINone) return JS_NULL;
  TVMFFIAny *own = malloc(sizeof *own);
  JSValue handle = own ? JS_NewObjectClass(context, (int)handle_class) : JS_EXCEPTION;
  if (JS_IsException(handle)) {
    release(&value);
    free(own);
    return JS_ThrowOutOfMemory(context);
  }
  *own = value;
  JS_SetOpaque(handle, own);
  return handle;
}

static JSValue throw_tvm_error(JSContext *context) {
  TVMFFIObjectHandle error = NULL;
  TVMFFIErrorMoveFromRaised(&error);
  if (!error) return JS_ThrowInternalError(context, "TVM failed");
  const TVMFFIErrorCell *cell = (const void *)((const char *)error + sizeof(TVMFFIObject));
  JS_ThrowInternalError(context, "%.*s", (int)cell->message.size, cell->message.data);
  TVMFFIObjectDecRef(error);
  return JS_EXCEPTION;
}

static JSValue throw_errno(JSContext *context) {
  return JS_ThrowInternalError(context, "%s", strerror(errno));
}

/* The bytes of a typed array; NULL if an exception has been thrown. */
static uint8_t *bytes_of(JSContext *context, JSValue array, size_t *size) {
  size_t offset = 0, whole = 0;
  JSValue buffer = JS_GetTypedArrayBuffer(context, array, &offset, size, NULL);
  uint8_t *start = JS_IsException(buffer) ? NULL : JS_GetArrayBuffer(context, &whole, buffer);
  JS_FreeValue(context, buffer);
  return start ? start + offset : NULL;
}

/* Maps a file read-only, or for a `file` of -1 zeros that take memory only once they are written.
 * The mapping lasts until the engine is closed. */
static JSValue map(JSContext *context, int file, size_t size) {
  modelbay_engine *engine = JS_GetContextOpaque(context);
  if (size == 0) return JS_NewArrayBufferCopy(context, (const uint8_t *)"", 0);
  void *address = file < 0 ? mmap(NULL, size, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                           : mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (address == MAP_FAILED) return throw_errno(context);
  mapping *entry = malloc(sizeof *entry);
  if (!entry) {
    munmap(address, size);
    return JS_ThrowOutOfMemory(context);
  }
  *entry = (mapping){address, size, engine->mappings};
  engine->mappings = entry;
  return JS_NewArrayBuffer(context, address, size, NULL, NULL, false);
}

BINDING(map_file) {
  const char *path = JS_ToCString(context, given[0]);
  if (!path) return JS_EXCEPTION;
  struct stat status;
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  JSValue buffer = file < 0 || fstat(file, &status) ? throw_errno(context)
                                                    : map(context, file, (size_t)status.st_size);
  if (file >= 0) close(file);
  JS_FreeCString(context, path);
  return buffer;
}

BINDING(allocate) {
  uint64_t size = 0;
  return JS_ToIndex(context, &size, given[0]) ? JS_EXCEPTION : map(context, -1, size);
}

BINDING(address) {
  size_t size = 0;
  const uint8_t *bytes = bytes_of(context, given[0], &size);
  return bytes ? JS_NewInt64(context, (intptr_t)bytes) : JS_EXCEPTION;
}

BINDING(checksum) {
  size_t size = 0;
  const uint8_t *bytes = bytes_of(context, given[0], &size);
  return bytes ? JS_NewInt64(context, (int64_t)crc32_z(0, bytes, size)) : JS_EXCEPTION;
}

BINDING(encode) {
  size_t size = 0;
  const char *text = JS_ToCStringLen(context, &size, given[0]);
  JSValue buffer =
      text ? JS_NewArrayBufferCopy(context, (const uint8_t *)text, size) : JS_EXCEPTION;
  JS_FreeCString(context, text);
  return buffer;
}

BINDING(decode) {
  size_t size = 0;
  const uint8_t *bytes = bytes_of(context, given[0], &size);
  return bytes ? JS_NewStringLen(context, (const char *)bytes, size) : JS_EXCEPTION;
}

static bool has_instructions(const char *name) {
#if defined(__x86_64__)
  unsigned features = 0, unused = 0;
  if (!strcmp(name, "avx2")) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!strcmp(name, "avx512vnni")) {
    return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw");
  }
  if (!strcmp(name, "avxvnni")) {
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    return __builtin_cpu_supports("avx2") && (features & 1U << 4U);
  }
#elif defined(__APPLE__)
  int has = 0;
  size_t size = sizeof has;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, NULL, 0);
  if (!strcmp(name, "dotprod")) return has;
#else
  if (!strcmp(name, "dotprod")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return !strcmp(name, "portable");
}

BINDING(supports) {
  const char *name = JS_ToCString(context, given[0]);
  JSValue result = name ? JS_NewBool(context, has_instructions(name)) : JS_EXCEPTION;
  JS_FreeCString(context, name);
  return result;
}

BINDING(global) {
  TVMFFIByteArray name = {0};
  name.data = JS_ToCStringLen(context, &name.size, given[0]);
  if (!name.data) return JS_EXCEPTION;
  TVMFFIAny function = {.type_index = kTVMFFIFunction};
  int failed = TVMFFIFunctionGetGlobal(&name, &function.v_ptr);
  JS_FreeCString(context, name.data);
  if (failed) return throw_tvm_error(context);
  return function.v_ptr ? new_handle(context, function) : JS_NULL;
}

BINDING(dtype) {
  TVMFFIByteArray name = {0};
  name.data = JS_ToCStringLen(context, &name.size, given[0]);
  if (!name.data) return JS_EXCEPTION;
  TVMFFIAny value = {.type_index = kTVMFFIDataType};
  int failed = TVMFFIDataTypeFromString(&name, &value.v_dtype);
  JS_FreeCString(context, name.data);
  return failed ? throw_tvm_error(context) : new_handle(context, value);
}

BINDING(device) {
  int32_t type = 0;
  if (JS_ToInt32(context, &type, given[0])) return JS_EXCEPTION;
  return new_handle(context, (TVMFFIAny){.type_index = kTVMFFIDevice, .v_device = {type, 0}});
}

/* Converts an argument for a call into TVM. The caller frees a string with JS_FreeCString. */
static bool to_tvm(JSContext *context, JSValue given, TVMFFIAny *value) {
  *value = (TVMFFIAny){.type_index = kTVMFFINone};
  if (JS_IsNull(given)) return true;
  if (JS_IsString(given)) {
    *value = (TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = JS_ToCString(context, given)};
    return value->v_c_str;
  }
  if (JS_IsNumber(given) || JS_IsBool(given)) {
    value->type_index = JS_IsBool(given) ? kTVMFFIBool : kTVMFFIInt;
    return !JS_ToInt64(context, &value->v_int64, given);
  }
  const TVMFFIAny *held = JS_GetOpaque2(context, given, handle_class);
  if (held) *value = *held;
  return held;
}

BINDING(call) {
  TVMFFIAny *values = calloc((size_t)count, sizeof *values);
  if (!values) return JS_ThrowOutOfMemory(context);
  int done = 0;
  while (done < count && to_tvm(context, given[done], &values[done])) done++;
  JSValue result = JS_EXCEPTION;
  if (done == count) {
    TVMFFIAny returned = {.type_index = kTVMFFINone};
    int failed = TVMFFIFunctionCall(values[0].v_ptr, values + 1, count - 1, &returned);
    result = failed ? throw_tvm_error(context) : new_handle(context, returned);
  }
  for (int i = 0; i < done; i++) {
    if (values[i].type_index == kTVMFFIRawStr) JS_FreeCString(context, values[i].v_c_str);
  }
  free(values);
  return result;
}

typedef struct {
  DLManagedTensor tensor;
  int64_t shape[];
} tensor_view;

static void free_view(DLManagedTensor *tensor) { free(tensor); }

BINDING(view) {
  size_t size = 0;
  uint8_t *bytes = bytes_of(context, given[0], &size);
  const TVMFFIAny *type = bytes ? JS_GetOpaque2(context, given[1], handle_class) : NULL;
  if (!type) return JS_EXCEPTION;
  int axes = count - 2;
  tensor_view *made = calloc(1, sizeof *made + (size_t)axes * sizeof *made->shape);
  if (!made) return JS_ThrowOutOfMemory(context);
  double needed = type->v_dtype.bits / 8.0;
  for (int axis = 0; axis < axes; axis++) {
    JS_ToInt64(context, &made->shape[axis], given[2 + axis]);
    needed *= (double)made->shape[axis];
  }
  made->tensor.deleter = free_view;
  made->tensor.dl_tensor = (DLTensor){.data = bytes,
                                      .device = {kDLCPU, 0},
                                      .ndim = axes,
                                      .dtype = type->v_dtype,
                                      .shape = made->shape};
  TVMFFIAny tensor = {.type_index = kTVMFFITensor};
  bool fits = needed <= (double)size;
  if (fits && !TVMFFITensorFromDLPack(&made->tensor, 64, true, &tensor.v_ptr)) {
    return new_handle(context, tensor);
  }
  free(made);
  return fits ? throw_tvm_error(context) : JS_ThrowRangeError(context, "a tensor lacks bytes");
}

static void *work(void *given) {
  worker *own = given;
  TVMFFIAny unused = {.type_index = kTVMFFINone};
  TVMFFIFunctionCall(own->function, own->arguments, 2, &unused);
  return NULL;
}

BINDING(spawn) {
  modelbay_engine *engine = JS_GetContextOpaque(context);
  const TVMFFIAny *function = JS_GetOpaque2(context, given[0], handle_class);
  if (!function) return JS_EXCEPTION;
  worker *made = malloc(sizeof *made);
  if (!made) return JS_ThrowOutOfMemory(context);
  *made = (worker){.function = function->v_ptr, .next = engine->workers};
  for (int i = 0; i < 2; i++) to_tvm(context, given[1 + i], &made->arguments[i]);
  int failure = pthread_create(&made->thread, NULL, work, made);
  if (failure) {
    free(made);
    return JS_ThrowInternalError(context, "Cannot start a thread: %s.", strerror(failure));
  }
  TVMFFIObjectIncRef(function->v_ptr);
  engine->workers = made;
  return JS_UNDEFINED;
}

BINDING(send_json) {
  modelbay_engine *engine = JS_GetContextOpaque(context);
  const char *json = JS_ToCString(context, given[0]);
  if (!json) return JS_EXCEPTION;
  if (engine->callback && engine->callback(json, engine->user)) {
    engine->callback = NULL;
    engine->stopped = true;
  }
  JS_FreeCString(context, json);
  return JS_UNDEFINED;
}

BINDING(is_stopped) {
  const modelbay_engine *engine = JS_GetContextOpaque(context);
  return JS_NewBool(context, engine->stopped);
}

static const JSCFunctionListEntry HOST[] = {
    JS_PROP_STRING_DEF("machine", MACHINE, 0),
    JS_PROP_STRING_DEF("system", SYSTEM, 0),
    JS_CFUNC_DEF("supports", 1, supports),
    JS_CFUNC_DEF("mapFile", 1, map_file),
    JS_CFUNC_DEF("allocate", 1, allocate),
    JS_CFUNC_DEF("address", 1, address),
    JS_CFUNC_DEF("crc32", 1, checksum),
    JS_CFUNC_DEF("encode", 1, encode),
    JS_CFUNC_DEF("decode", 1, decode),
    JS_CFUNC_DEF("global", 1, global),
    JS_CFUNC_DEF("call", 1, call),
    JS_CFUNC_DEF("dtype", 1, dtype),
    JS_CFUNC_DEF("device", 1, device),
    JS_CFUNC_DEF("view", 2, view),
    JS_CFUNC_DEF("spawn", 3, spawn),
    JS_CFUNC_DEF("send", 1, send_json),
    JS_CFUNC_DEF("isStopped", 0, is_stopped),
};

bool add_host(JSContext *context) {
  static const JSClassDef definition = {.class_name = "Handle", .finalizer = finalize_handle};
  if (JS_NewClass(JS_GetRuntime(context), JS_NewClassID(&handle_class), &definition)) return false;
  JSValue host = JS_NewObject(context);
  if (JS_IsException(host)) return false;
  JS_SetPropertyFunctionList(context, host, HOST, sizeof HOST / sizeof *HOST);
  JSValue globals = JS_GetGlobalObject(context);
  bool added = JS_SetPropertyStr(context, globals, "host", host) >= 0;
  JS_FreeValue(context, globals);
  return added;
}
