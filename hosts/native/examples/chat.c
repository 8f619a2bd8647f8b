/* chat BUNDLE REQUEST...: answers each request in turn, and prints each chunk on a line. */
#include <modelbay.h>
#include <stdio.h>

static int print(const char *json, void *out) {
  return fprintf(out, "%s\n", json) < 0 || fflush(out);
}

static modelbay_status explained(modelbay_status status, char **error) {
  if (status != MODELBAY_OK) fprintf(stderr, "%s\n", *error);
  modelbay_free(*error);
  return status;
}

int main(int count, char **arguments) {
  if (count < 3) {
    fputs("usage: chat BUNDLE '{\"messages\": [...], \"stream\": true}'...\n", stderr);
    return MODELBAY_BAD_REQUEST;
  }
  modelbay_engine *engine = NULL;
  char *error = NULL;
  modelbay_status status = explained(modelbay_open(arguments[1], 0, &engine, &error), &error);
  for (int i = 2; engine && i < count; i++) {
    modelbay_status own =
        explained(modelbay_chat(engine, arguments[i], print, stdout, &error), &error);
    if (own != MODELBAY_OK) status = own;
  }
  modelbay_close(engine);
  return (int)status;
}
