// Uses the whole C interface on the device that its argument names, and releases everything.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <pthread.h>
#include <stddef.h>
#include <unistd.h>

#include "expect.h"

// The core of the ABI, declared again: a change to any of it is a compile error here.
int vaddr_device_open(const char *, vaddr_device **);
int vaddr_device_close(vaddr_device *);
int vaddr_malloc(vaddr_device *, uint64_t, vaddr_t *);
int vaddr_free(vaddr_device *, vaddr_t);
int vaddr_range_of(vaddr_device *, vaddr_t, vaddr_range *);
int vaddr_stream_create(vaddr_device *, vaddr_stream **);
int vaddr_stream_sync(vaddr_stream *);
int vaddr_stream_destroy(vaddr_stream *);
int vaddr_write(vaddr_stream *, vaddr_t, const void *, uint64_t);
int vaddr_read(vaddr_stream *, void *, vaddr_t, uint64_t);
int vaddr_copy(vaddr_stream *, vaddr_t, vaddr_t, uint64_t);
int vaddr_kernel_create(vaddr_device *, const char *, const char *, const char *, vaddr_kernel **);
int vaddr_kernel_destroy(vaddr_kernel *);
int vaddr_launch(vaddr_stream *, vaddr_kernel *, uint32_t, const size_t *, const size_t *, uint32_t, const vaddr_arg *);
const char *vaddr_last_error(void);
int vaddr_reserve(vaddr_device *, uint64_t, vaddr_t *);
int vaddr_set_region(vaddr_device *, vaddr_t, uint64_t, const char *);
int vaddr_discard(vaddr_stream *, vaddr_t, uint64_t);
int vaddr_map_file(vaddr_device *, const char *, uint64_t, uint64_t, vaddr_t *);
_Static_assert(sizeof(vaddr_range) == 16 && offsetof(vaddr_range, size) == 8, "vaddr_range");
_Static_assert(sizeof(vaddr_arg) == 32 && offsetof(vaddr_arg, size) == 8 && offsetof(vaddr_arg, kind) == 16, "vaddr_arg");
_Static_assert(sizeof(vaddr_stats) == 192 && sizeof(vaddr_properties) == 112, "structs grow into their reserve");
_Static_assert(VADDR_ERROR_INVALID_INPUT == 1 && VADDR_ERROR_NO_DEVICE == 2 && VADDR_ERROR_UNSUPPORTED == 3 &&
                   VADDR_ERROR_OUT_OF_MEMORY == 4 && VADDR_ERROR_TOO_LARGE == 5 && VADDR_ERROR_NULL == 6 &&
                   VADDR_ERROR_UNALLOCATED == 7 && VADDR_ERROR_FREED == 8 && VADDR_ERROR_FOREIGN == 9 &&
                   VADDR_ERROR_OUT_OF_BOUNDS == 10 && VADDR_ERROR_INTERIOR == 11 && VADDR_ERROR_OWNED == 12 &&
                   VADDR_ERROR_MISALIGNED == 13 && VADDR_ERROR_BUILD == 14 && VADDR_ERROR_EXECUTION == 15 &&
                   VADDR_ERROR_DRIVER == 16 && VADDR_ERROR_INTERNAL == 17 && VADDR_ERROR_IO == 18,
               "status numbers never change");

static vaddr_device *device;
static vaddr_stream *stream;
static vaddr_properties properties;
static int releases;

static int32_t get(vaddr_t addr) {
  int32_t value;
  OK(vaddr_read(stream, &value, addr, sizeof value));
  return value;
}

static vaddr_t ramp(void) {
  const int32_t values[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  vaddr_t addr;
  OK(vaddr_malloc(device, sizeof values, &addr));
  OK(vaddr_write(stream, addr, values, sizeof values));
  return addr;
}

static const char *host_add(void *user, const vaddr_grid *grid, const void *const *args) {
  const int32_t amount = *(const int32_t *)args[0];
  if (user != &releases || *(const size_t *)args[2] != 64) return "an argument was lost";
  for (size_t i = 0; i < grid->global[0]; i++) (*(int32_t *const *)args[1])[i] += amount;
  return amount < 0 ? "a negative amount" : NULL;
}

static void count_release(void *user) { ++*(int *)user; }

static vaddr_kernel *add_kernel(void) {
  const char *source = "/* caf\xe9 */ kernel void add(T n, global T *p, local T *t) { p[get_global_id(0)] += n; }";
  const vaddr_param params[] = {{VADDR_ARG_INTEGER, 4}, {VADDR_ARG_READ_WRITE | VADDR_POINTEE_I32, 4}, {VADDR_ARG_LOCAL, 0}};
  vaddr_kernel *kernel = NULL;
  const int on_host = vaddr_kernel_create_host(device, "add", host_add, &releases, count_release, 3, params, &kernel);
  const int compiled = vaddr_kernel_create(device, source, "-DT=int", "add", &kernel);
  const int is_host = properties.kernels == VADDR_KERNELS_HOST;
  EXPECT((is_host ? on_host : compiled) == VADDR_OK && (is_host ? compiled : on_host) == VADDR_ERROR_UNSUPPORTED);
  return kernel;
}

static void test_memory(void) {
  vaddr_t addr = ramp(), aligned, untouched = 77;
  vaddr_range range;
  vaddr_stats stats;
  OK(vaddr_set_label(device, addr + 3, "weights"));
  OK(vaddr_range_of(device, addr + 32, &range));
  EXPECT(range.base == addr && range.size == 32);
  OK(vaddr_copy(stream, addr + 4, addr, 12));
  OK(vaddr_fill(stream, addr + 20, "\1\0\0\0\2\0\0\0", 8, 8));
  EXPECT(get(addr + 12) == 2 && get(addr + 16) == 4 && get(addr + 24) == 2 && get(addr + 28) == 7);
  OK(vaddr_stream_malloc(stream, 0, 4096, &aligned));
  OK(vaddr_device_stats(device, &stats));
  EXPECT(aligned % 4096 == 0 && stats.live_allocations == 2 && stats.live_bytes == 32);

  REFUSED(vaddr_fill(stream, addr, "abc", 3, 8), INVALID_INPUT, "does not divide");
  REFUSED(vaddr_fill(stream, addr, "", 0, 8), INVALID_INPUT, "does not divide");
  REFUSED(vaddr_write(stream, addr, "", UINT64_MAX), OUT_OF_BOUNDS, "\"weights\"");
  REFUSED(vaddr_read(stream, &untouched, addr + 28, 8), OUT_OF_BOUNDS, "\"weights\"");
  REFUSED(vaddr_read(stream, &untouched, 0, 8), NULL, "null");
  REFUSED(vaddr_malloc(device, UINT64_MAX, &untouched), TOO_LARGE, "too large");
  REFUSED(vaddr_malloc(device, 65 << 20, &untouched), OUT_OF_MEMORY, "budget");
  REFUSED(vaddr_malloc_aligned(device, 1, 3, &untouched), INVALID_INPUT, "alignment");
  REFUSED(vaddr_free(device, addr + 4), INTERIOR, "not the start");
  REFUSED(vaddr_range_of(device, 8, &range), UNALLOCATED, "0x8");
  OK(vaddr_free(device, addr));
  REFUSED(vaddr_free(device, addr), FREED, "freed");
  EXPECT(untouched == 77 && range.base == addr);
  OK(vaddr_free(device, aligned));
  OK(vaddr_device_trim(device));
  OK(vaddr_device_stats(device, &stats));
  EXPECT(stats.reserved_bytes == 0 && stats.driver_frees == stats.driver_allocations && stats.peak_live_bytes >= 32);
  OK(vaddr_device_reset_peaks(device));
  OK(vaddr_device_stats(device, &stats));
  EXPECT(stats.peak_live_bytes == 0 && stats.peak_reserved_bytes == 0);

  vaddr_shortage shortage;
  EXPECT(vaddr_malloc_aligned(device, 1ull << 42, 1, &aligned) == VADDR_ERROR_TOO_LARGE);
  EXPECT(vaddr_last_shortage(&shortage) == 1 && shortage.short_bytes + shortage.limit_bytes == 1ull << 42);
  EXPECT(vaddr_device_trim(NULL) != VADDR_OK && vaddr_last_shortage(&shortage) == 0);
}

static void test_moves_and_reports(void) {
  vaddr_t first, large;
  uint64_t moved = 77;
  char *json;
  OK(vaddr_stream_malloc(stream, 4096, 0, &first));
  const vaddr_t addr = ramp();
  OK(vaddr_set_label(device, addr, "kept"));
  OK(vaddr_free(device, first));
  OK(vaddr_device_compact(device, UINT64_MAX, &moved));
  OK(vaddr_prefetch(stream, addr + 4));
  EXPECT(moved == (properties.addressing == VADDR_ADDRESSING_PSEUDO ? 32 : 0) && get(addr + 28) == 7);
  REFUSED(vaddr_malloc(device, 64 << 20, &large), OUT_OF_MEMORY, "\"kept\" (32 bytes)");
  REFUSED(vaddr_device_set_budget(device, 1), OUT_OF_MEMORY, "a budget of 1 bytes");
  OK(vaddr_device_report(device, &json));
  EXPECT(strstr(json, "\"label\": \"kept\"") != NULL);
  OK(vaddr_string_destroy(json));
  OK(vaddr_string_destroy(NULL));
  OK(vaddr_free(device, addr));
  REFUSED(vaddr_prefetch(stream, addr), FREED, "freed");
}

static void test_launches(void) {
  vaddr_kernel *kernel = add_kernel();
  const vaddr_t addr = ramp(), inner = addr + 12, odd = addr + 2;
  const int32_t ten = 10, negative = -1;
  const size_t items = 2, none = 0;
  const vaddr_arg good[] = {{&ten, 4, 0, 0}, {&inner, 8, 0, 0}, {NULL, 64, 0, 0}};
  const struct {
    int index, status;
    vaddr_arg arg;
  } bad[] = {
      {0, VADDR_ERROR_INVALID_INPUT, {&inner, 8, 0, 0}},
      {0, VADDR_ERROR_INVALID_INPUT, {&ten, 4, VADDR_ARG_FLOAT, 0}},
      {0, VADDR_ERROR_INVALID_INPUT, {&ten, 4, 99, 0}},
      {0, VADDR_ERROR_INVALID_INPUT, {NULL, 4, 0, 0}},
      {1, VADDR_ERROR_INVALID_INPUT, {&ten, 4, 0, 0}},
      {1, VADDR_ERROR_INVALID_INPUT, {&inner, 8, VADDR_ARG_SCALAR, 0}},
      {1, VADDR_ERROR_INVALID_INPUT, {NULL, 8, 0, 0}},
      {1, VADDR_ERROR_MISALIGNED, {&odd, 8, 0, 0}},
      {1, VADDR_ERROR_OUT_OF_BOUNDS, {&inner, 8, VADDR_ARG_WRITE, 21}},
      {0, VADDR_ERROR_INVALID_INPUT, {&ten, 4, VADDR_ARG_INTEGER | VADDR_POINTEE_I32, 0}},
      {1, VADDR_ERROR_INVALID_INPUT, {&inner, 8, VADDR_ARG_POINTER | VADDR_POINTEE_F32, 0}},
      {1, VADDR_ERROR_INVALID_INPUT, {&inner, 8, VADDR_ARG_POINTER | 0x7700, 0}},
      {1, VADDR_ERROR_OUT_OF_BOUNDS, {&inner, 8, VADDR_ARG_WRITE | VADDR_POINTEE_I32, 21}},
      {1, VADDR_ERROR_INVALID_INPUT, {&inner, 8, VADDR_ARG_OVERWRITE, 0}},
      {1, VADDR_ERROR_OUT_OF_BOUNDS, {&inner, 8, VADDR_ARG_OVERWRITE | VADDR_POINTEE_I32, 21}},
      {2, VADDR_ERROR_INVALID_INPUT, {&ten, 64, 0, 0}},
  };
  for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
    vaddr_arg args[] = {good[0], good[1], good[2]};
    args[bad[i].index] = bad[i].arg;
    EXPECT(vaddr_launch(stream, kernel, 1, &items, NULL, 3, args) == bad[i].status && strstr(vaddr_last_error(), "argument"));
  }
  REFUSED(vaddr_launch(stream, kernel, 4, &items, NULL, 3, good), INVALID_INPUT, "dimensions");
  REFUSED(vaddr_launch(stream, kernel, 1, &items, NULL, UINT32_MAX, good), INVALID_INPUT, "expected 3");
  REFUSED(vaddr_launch(stream, kernel, 1, NULL, NULL, 3, good), INVALID_INPUT, "`global`");
  REFUSED(vaddr_launch(stream, kernel, 1, &items, NULL, 3, NULL), INVALID_INPUT, "`args`");
  OK(vaddr_launch(stream, kernel, 1, &none, NULL, 3, good));
  OK(vaddr_launch(stream, kernel, 1, &items, &items, 3, good));
  EXPECT(get(inner - 4) == 2 && get(inner) == 13 && get(inner + 4) == 14 && get(inner + 8) == 5);
  if (properties.kernels == VADDR_KERNELS_HOST) {
    const vaddr_arg failing[] = {{&negative, 4, 0, 0}, good[1], good[2]};
    OK(vaddr_launch(stream, kernel, 1, &items, NULL, 3, failing));
    REFUSED(vaddr_stream_sync(stream), EXECUTION, "a negative amount");
  } else {
    REFUSED(vaddr_kernel_create(device, "kernel void k() {}", NULL, "other", &kernel), BUILD, "it has k");
  }
  OK(vaddr_kernel_destroy(kernel));
  EXPECT(releases == (properties.kernels == VADDR_KERNELS_HOST));
  OK(vaddr_free(device, addr));
}

static void test_transfers_and_events(void) {
  vaddr_device *cpu;
  vaddr_stream *other;
  vaddr_host_buffer *buffer;
  vaddr_event *event;
  vaddr_t addr = ramp(), adopted;
  int32_t own[2] = {0, 0};
  void *data;
  int done;
  OK(vaddr_host_buffer_create(device, 16, &buffer));
  OK(vaddr_host_buffer_data(buffer, &data));
  REFUSED(vaddr_read_async(stream, buffer, addr, 17), INVALID_INPUT, "holds 16");
  REFUSED(vaddr_read_async(stream, buffer, addr + 28, 8), OUT_OF_BOUNDS, "overrun");
  OK(vaddr_read_async(stream, buffer, addr + 20, 8));
  REFUSED(vaddr_write_async(stream, addr, buffer, 8), INVALID_INPUT, "in a transfer");
  OK(vaddr_host_buffer_wait(buffer));
  OK(vaddr_host_buffer_is_done(buffer, &done));
  EXPECT(done && ((int32_t *)data)[1] == 6 && ((int32_t *)data)[2] == 0);
  OK(vaddr_write_async(stream, addr, buffer, 16));
  OK(vaddr_host_buffer_destroy(buffer));

  OK(vaddr_device_open("cpu", &cpu));
  OK(vaddr_stream_create(cpu, &other));
  OK(vaddr_adopt_host(cpu, own, sizeof own, &adopted));
  OK(vaddr_event_record(stream, &event));
  OK(vaddr_stream_wait_for(other, event));
  OK(vaddr_event_is_done(event, &done));
  OK(vaddr_event_wait(event));
  REFUSED(vaddr_copy(other, adopted, addr, 8), FOREIGN, "belongs to");
  OK(vaddr_device_close(cpu));
  OK(vaddr_copy_from(other, adopted, stream, addr, 8));
  OK(vaddr_stream_sync(other));
  EXPECT(done && adopted == (vaddr_t)(uintptr_t)own && own[0] == 5 && own[1] == 6);
  OK(vaddr_copy_from_async(other, adopted, stream, addr + 4, 4));
  OK(vaddr_stream_sync(other));
  EXPECT(own[0] == 6 && own[1] == 6);
  OK(vaddr_event_destroy(event));
  OK(vaddr_stream_destroy(other));
  OK(vaddr_free(device, addr));
}

static cl_uint context_references(cl_context context) {
  cl_uint count;
  OK(clGetContextInfo(context, CL_CONTEXT_REFERENCE_COUNT, sizeof count, &count, NULL));
  return count;
}

static void test_opencl_adoption(void) {
  const cl_device_id id = properties.raw_device;
  const cl_context context = clCreateContext(NULL, 1, &id, NULL, NULL, NULL);
  const cl_command_queue queue = clCreateCommandQueue(context, id, 0, NULL);
  const cl_command_queue unordered = clCreateCommandQueue(context, id, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
  const cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, 64, NULL, NULL);

  vaddr_device *guest;
  vaddr_stream *theirs, *ours;
  vaddr_pin *pin;
  vaddr_place place;
  vaddr_t addr;
  void *raw_queue;
  char found[4] = {0};
  OK(vaddr_device_adopt_opencl(context, id, NULL, &guest));
  REFUSED(vaddr_stream_adopt(guest, unordered, &theirs), UNSUPPORTED, "out-of-order");
  REFUSED(vaddr_adopt_cl_mem(device, buffer, &addr), FOREIGN, "another OpenCL context");
  REFUSED(vaddr_adopt_host(guest, found, sizeof found, &addr), UNSUPPORTED, "cpu");
  OK(vaddr_stream_adopt(guest, queue, &theirs));
  OK(vaddr_stream_create(guest, &ours));
  OK(vaddr_adopt_cl_mem(guest, buffer, &addr));
  OK(vaddr_fill(ours, addr, "a", 1, 64));
  REFUSED(vaddr_pin_create(theirs, addr + 5, 2, VADDR_ARG_LOCAL, &pin), INVALID_INPUT, "access");
  OK(vaddr_pin_create(theirs, addr + 5, 2, VADDR_ARG_WRITE, &pin));
  OK(vaddr_pin_place(pin, &place));
  OK(vaddr_stream_raw_queue(theirs, &raw_queue));
  EXPECT(place.buffer == buffer && place.offset == 5 && place.queue == queue && raw_queue == queue);
  OK(clEnqueueFillBuffer(place.queue, place.buffer, "b", 1, place.offset, 2, 0, NULL, NULL));
  OK(vaddr_pin_destroy(pin));
  OK(vaddr_read(ours, found, addr + 4, sizeof found));
  EXPECT(memcmp(found, "abba", 4) == 0);
  OK(vaddr_free(guest, addr));
  OK(vaddr_device_close(guest));
  OK(vaddr_stream_destroy(theirs));
  OK(vaddr_stream_destroy(ours));

  // Queues, buffers and events each hold the context, so one left over would show here. PoCL's
  // threads drop a finished command's references a moment later.
  OK(clReleaseMemObject(buffer) | clReleaseCommandQueue(queue) | clReleaseCommandQueue(unordered));
  for (int tries = 0; tries < 1000 && context_references(context) > 1; tries++) {
    nanosleep(&(struct timespec){0, 2000000}, NULL);
  }
  EXPECT(context_references(context) == 1);
  OK(clReleaseContext(context));
}

static void test_null_arguments(void) {
  union {
    vaddr_device *device;
    vaddr_stream *stream;
    vaddr_kernel *kernel;
    vaddr_event *event;
    vaddr_pin *pin;
    vaddr_host_buffer *buffer;
    void *pointer;
    vaddr_t addr;
    int flag;
    vaddr_range range;
    vaddr_place place;
    vaddr_stats stats;
    vaddr_properties properties;
  } out, pristine;
  memset(&out, 0x5a, sizeof out);
  memcpy(&pristine, &out, sizeof out);
  const vaddr_t addr = ramp();
  const size_t one = 1;
  const int statuses[] = {
      vaddr_device_open(NULL, &out.device), vaddr_device_open("cpu", NULL),
      vaddr_device_adopt_opencl(NULL, NULL, NULL, &out.device), vaddr_device_trim(NULL),
      vaddr_device_properties(NULL, &out.properties), vaddr_device_properties(device, NULL),
      vaddr_device_stats(NULL, &out.stats), vaddr_device_stats(device, NULL),
      vaddr_malloc(NULL, 1, &out.addr), vaddr_malloc(device, 1, NULL), vaddr_free(NULL, addr),
      vaddr_stream_malloc(NULL, 1, 0, &out.addr), vaddr_stream_malloc(stream, 1, 0, NULL),
      vaddr_adopt_cl_mem(NULL, NULL, &out.addr), vaddr_adopt_host(device, NULL, 1, &out.addr),
      vaddr_range_of(NULL, addr, &out.range), vaddr_range_of(device, addr, NULL), vaddr_set_label(device, addr, NULL),
      vaddr_stream_create(NULL, &out.stream), vaddr_stream_create(device, NULL), vaddr_stream_sync(NULL),
      vaddr_stream_adopt(NULL, NULL, &out.stream), vaddr_stream_raw_queue(NULL, &out.pointer),
      vaddr_write(NULL, addr, "", 1), vaddr_write(stream, addr, NULL, 1), vaddr_read(NULL, &out, addr, 1),
      vaddr_read(stream, NULL, addr, 1), vaddr_copy(NULL, addr, addr, 1), vaddr_fill(stream, addr, NULL, 1, 1),
      vaddr_copy_from(stream, addr, NULL, addr, 1), vaddr_copy_from(NULL, addr, stream, addr, 1),
      vaddr_copy_from_async(stream, addr, NULL, addr, 1), vaddr_copy_from_async(NULL, addr, stream, addr, 1),
      vaddr_event_record(NULL, &out.event), vaddr_event_record(stream, NULL), vaddr_event_wait(NULL),
      vaddr_event_is_done(NULL, &out.flag), vaddr_stream_wait_for(stream, NULL),
      vaddr_host_buffer_create(NULL, 1, &out.buffer), vaddr_host_buffer_data(NULL, &out.pointer),
      vaddr_host_buffer_is_done(NULL, &out.flag), vaddr_host_buffer_wait(NULL),
      vaddr_write_async(stream, addr, NULL, 1), vaddr_read_async(stream, NULL, addr, 1),
      vaddr_pin_create(NULL, addr, 1, VADDR_ARG_READ, &out.pin), vaddr_pin_place(NULL, &out.place),
      vaddr_kernel_create(device, NULL, NULL, "k", &out.kernel), vaddr_kernel_create(device, "", NULL, NULL, &out.kernel),
      vaddr_kernel_create_host(device, "k", NULL, NULL, NULL, 0, NULL, &out.kernel),
      vaddr_launch(stream, NULL, 1, &one, NULL, 0, NULL), vaddr_launch(NULL, NULL, 1, &one, NULL, 0, NULL),
  };
  for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++) EXPECT(statuses[i] == VADDR_ERROR_INVALID_INPUT);
  EXPECT(memcmp(&out, &pristine, sizeof out) == 0);
  OK(vaddr_free(device, 0) | vaddr_device_close(NULL) | vaddr_stream_destroy(NULL) | vaddr_kernel_destroy(NULL));
  OK(vaddr_event_destroy(NULL) | vaddr_pin_destroy(NULL) | vaddr_host_buffer_destroy(NULL) | vaddr_write(stream, 0, NULL, 0));
  OK(vaddr_free(device, addr));
  OK(vaddr_device_stats(device, &out.stats));
  EXPECT(out.stats.live_allocations == 0);
}

static void test_ranges(void) {
  const int32_t values[2] = {5, 6};
  const uint64_t far = 500 << 20;
  vaddr_t flat;
  REFUSED(vaddr_reserve(device, UINT64_MAX, &flat), TOO_LARGE, "2199023255552");
  OK(vaddr_reserve(device, 2 * far, &flat));
  OK(vaddr_set_region(device, flat + far, 8, "bias") | vaddr_set_region(device, flat, 8, NULL));
  REFUSED(vaddr_set_region(device, flat + far + 4, 8, NULL), INVALID_INPUT, "\"bias\"");
  OK(vaddr_write(stream, flat + far, values, sizeof values));
  OK(vaddr_discard(stream, flat + far, 4));
  EXPECT(get(flat + 4) == 0 && get(flat + far) == 0 && get(flat + far + 4) == 6);
  REFUSED(vaddr_discard(stream, flat + far, UINT64_MAX), OUT_OF_BOUNDS, "\"bias\"");
  REFUSED(vaddr_fill(stream, flat, values, 4, far), OUT_OF_MEMORY, "67108864");
  OK(vaddr_free(device, flat));
}

static void test_mapped_file(void) {
  // The name is in Latin-1.
  char path[] = "/tmp/vaddr-\xe9-XXXXXX", text[5] = "";
  const int file = mkstemp(path);
  vaddr_t addr;
  EXPECT(write(file, "..abcd", 6) == 6);
  REFUSED(vaddr_map_file(device, NULL, 0, 1, &addr), INVALID_INPUT, "`path` is null");
  REFUSED(vaddr_map_file(device, path, 2, 5, &addr), INVALID_INPUT, "only 6 bytes");
  OK(vaddr_map_file(device, path, 2, 4, &addr));
  EXPECT(close(file) == 0 && unlink(path) == 0);
  OK(vaddr_write(stream, addr + 1, "B", 1));
  OK(vaddr_read(stream, text, addr, 4));
  EXPECT(strcmp(text, "aBcd") == 0);
  OK(vaddr_free(device, addr));
  REFUSED(vaddr_map_file(device, path, 0, 1, &addr), IO, "No such file");
}

static void *fail_on_this_thread(void *unused) {
  EXPECT(vaddr_last_error()[0] == 0);
  REFUSED(vaddr_device_open("cpu:7", &device), NO_DEVICE, "cpu:0");
  return unused;
}

int main(int argc, char **argv) {
  char spec[100];
  EXPECT(argc == 2 && strchr(vaddr_version(), '.'));
  REFUSED(vaddr_device_open("cpu,log=/dev/null/log", &device), IO, "/dev/null/log");
  snprintf(spec, sizeof spec, "%s,budget=64MiB", argv[1]);
  OK(vaddr_device_open(spec, &device));
  OK(vaddr_device_properties(device, &properties));
  OK(vaddr_stream_create(device, &stream));
  test_memory();
  test_moves_and_reports();
  test_launches();
  test_ranges();
  test_mapped_file();
  test_transfers_and_events();
  if (properties.addressing == VADDR_ADDRESSING_PSEUDO) test_opencl_adoption();
  test_null_arguments();

  pthread_t thread;
  REFUSED(vaddr_stream_sync(NULL), INVALID_INPUT, "`stream`");
  OK(pthread_create(&thread, NULL, fail_on_this_thread, NULL) || pthread_join(thread, NULL));
  EXPECT(strstr(vaddr_last_error(), "`stream`"));
  OK(vaddr_device_close(device));
  OK(vaddr_stream_destroy(stream));
  return 0;
}
