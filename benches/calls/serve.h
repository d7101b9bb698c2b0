// Answers the requests that main.rs describes. The including file defines `prepare` and `run`.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define OK(call) ((call) ? (fprintf(stderr, "%s failed\n", #call), exit(1)) : (void)0)

// In `run`, which returns whether there is such a call.
#define CALL(name, ...)                                          \
  if (strcmp(call, name) == 0) {                                 \
    for (size_t done = 0; done < repeats; done++) { __VA_ARGS__; } \
    SYNC;                                                        \
    return 1;                                                    \
  }

static void prepare(size_t bytes, size_t crowd, const char *source);
static int run(const char *call, size_t bytes, size_t repeats);

static double nanos(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

// The argument is the text of kernels.cl.
int main(int argc, char **argv) {
  char call[64];
  size_t bytes, crowd, repeats, prepared[2] = {0, 0};
  while (argc == 2 && scanf("%63s %zu %zu %zu", call, &bytes, &crowd, &repeats) == 4) {
    if (prepared[0] != bytes || prepared[1] != crowd) prepare(prepared[0] = bytes, prepared[1] = crowd, argv[1]);
    double start = nanos();
    if (run(call, bytes, repeats)) printf("%.0f\n", nanos() - start);
    else puts("-");
    fflush(stdout);
  }
  return argc != 2;
}
