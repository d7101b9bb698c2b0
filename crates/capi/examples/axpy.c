// One kernel on two offset pointers, from C.
//   cc axpy.c $(pkg-config --cflags --libs vaddr) -o axpy && ./axpy [SPEC]
#include <stdio.h>
#include <stdlib.h>
#include <vaddr.h>

static const char *SOURCE =
    "kernel void axpy(float a, global const float *x, global float *y) {"
    "    size_t i = get_global_id(0);"
    "    y[i] += a * x[i];"
    "}";

static void check(int status) {
  if (status == VADDR_OK) return;
  fprintf(stderr, "axpy: %s\n", vaddr_last_error());
  exit(1);
}

int main(int argc, char **argv) {
  vaddr_device *device;
  vaddr_stream *stream;
  vaddr_kernel *kernel;
  check(vaddr_device_open(argc > 1 ? argv[1] : "opencl", &device));
  check(vaddr_stream_create(device, &stream));
  check(vaddr_kernel_create(device, SOURCE, NULL, "axpy", &kernel));

  float values[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  vaddr_t data;
  check(vaddr_malloc(device, sizeof values, &data));
  check(vaddr_write(stream, data, values, sizeof values));

  const float a = 10;
  const vaddr_t x = data + 1 * sizeof(float), y = data + 5 * sizeof(float);
  const vaddr_arg args[] = {{&a, sizeof a, 0, 0}, {&x, sizeof x, 0, 0}, {&y, sizeof y, 0, 0}};
  const size_t items = 3;
  check(vaddr_launch(stream, kernel, 1, &items, NULL, 3, args));
  check(vaddr_read(stream, values, data, sizeof values));
  printf("%g %g %g %g\n", values[4], values[5], values[6], values[7]);

  check(vaddr_free(device, data));
  check(vaddr_kernel_destroy(kernel));
  check(vaddr_stream_destroy(stream));
  check(vaddr_device_close(device));
  return values[4] == 4 && values[5] == 15 && values[6] == 26 && values[7] == 37 ? 0 : 1;
}
