// The calls through C.
#include <vaddr.h>

#include "serve.h"

#define SYNC OK(vaddr_stream_sync(stream))

static vaddr_device *device;
static vaddr_stream *stream;
static vaddr_kernel *empty;
static vaddr_t x, y, range;
static vaddr_event *ended;
static vaddr_host_buffer *locked;
static void *host;

static void prepare(size_t bytes, size_t crowd, const char *source) {
  const float zero = 0;
  vaddr_stream *other = NULL;
  OK(vaddr_device_open("opencl", &device) || vaddr_stream_create(device, &stream) || vaddr_reserve(device, bytes + 100 * crowd * 512, &range));
  for (size_t index = 0; index < 100 * crowd; index++) {
    OK(vaddr_malloc(device, 1000, &x) || vaddr_fill(stream, range + bytes + 256 + 512 * index, &zero, 4, 256));
    if (index + 1 < crowd) OK(vaddr_stream_create(device, &other) || vaddr_fill(other, x, &zero, 4, 1000));
  }
  host = memset(malloc(bytes), 0, bytes);
  OK(vaddr_stream_malloc(stream, bytes, 0, &x) || vaddr_write(stream, x, host, bytes) || vaddr_fill(stream, range, &zero, 4, bytes));
  OK(vaddr_stream_malloc(stream, bytes, 0, &y) || vaddr_write(stream, y, host, bytes) || vaddr_event_record(other, &ended));
  OK(vaddr_kernel_create(device, source, NULL, "empty", &empty) || vaddr_host_buffer_create(device, bytes, &locked) || vaddr_device_sync(device));
}

static int launch(vaddr_t *first, uint64_t extent) {
  const size_t one = 1;
  const vaddr_arg args[] = {{first, sizeof *first, extent ? VADDR_ARG_READ_WRITE : 0, extent}, {&x, sizeof x, 0, 0}};
  return vaddr_launch(stream, empty, 1, &one, &one, 2, args);
}

static int run(const char *call, size_t bytes, size_t repeats) {
  float one = 1;
  vaddr_event *event;
  vaddr_pin *pin;
  vaddr_stats stats;
  vaddr_t addr;
  CALL("launch", OK(launch(&y, 0)))
  CALL("launch_in_range", OK(launch(&range, bytes)))
  CALL("fill", OK(vaddr_fill(stream, y, &one, 4, bytes)))
  CALL("fill_in_range", OK(vaddr_fill(stream, range, &one, 4, bytes)))
  CALL("copy", OK(vaddr_copy(stream, y, x, bytes)))
  CALL("copy_2d", OK(vaddr_copy_2d(stream, y, 64, x, 64, 32, bytes / 64)))
  CALL("write", OK(vaddr_write(stream, y, host, bytes)))
  CALL("read", OK(vaddr_read(stream, host, x, bytes)))
  CALL("write_2d", OK(vaddr_write_2d(stream, y, 64, host, 64, 32, bytes / 64)))
  CALL("read_2d", OK(vaddr_read_2d(stream, host, 64, x, 64, 32, bytes / 64)))
  CALL("write_async", OK(vaddr_write_async_at(stream, y, locked, 0, bytes)))
  CALL("read_async", OK(vaddr_read_async_at(stream, locked, 0, x, bytes) || vaddr_host_buffer_wait(locked)))
  CALL("record", OK(vaddr_event_record(stream, &event) || vaddr_event_destroy(event)))
  CALL("wait_for", OK(vaddr_stream_wait_for(stream, ended)))
  CALL("sync", SYNC)
  CALL("pin", OK(vaddr_pin_create(stream, x, bytes, VADDR_ARG_READ, &pin) || vaddr_pin_destroy(pin)))
  CALL("axpy", OK(vaddr_saxpy(stream, bytes / 4, 2, x, 1, y, 1)))
  CALL("scal", OK(vaddr_sscal(stream, bytes / 4, 2, y, 1)))
  CALL("dot", OK(vaddr_sdot(stream, bytes / 4, x, 1, y, 1, &one)))
  CALL("allocate", OK(vaddr_stream_malloc(stream, bytes, 0, &addr) || vaddr_free(device, addr)))
  CALL("discard", OK(vaddr_discard(stream, range + bytes, 256)))
  CALL("prefetch", OK(vaddr_prefetch(stream, x)))
  CALL("stats", OK(vaddr_device_stats(device, &stats)))
  return 0;
}
