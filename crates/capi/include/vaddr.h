// vaddr: pointer arithmetic on device memory. cbindgen writes this file from crates/capi/src.
//
// - A function that returns int gives VADDR_OK (0), or another status and a message in
//   vaddr_last_error(). It writes its outputs only on success.
// - A null argument is an error unless its comment allows one. Releasing null succeeds, and so does
//   a null host pointer for 0 bytes.
// - Any thread may use any handle, and several at once, except a vaddr_host_buffer or a
//   vaddr_member. Release each handle once, in any order, when no other call is using it.
// - Calls that use the same memory run in the order submitted, on whatever streams.
// - Status numbers and struct layouts never change. A struct with reserved fields grows into
//   them, and they are 0 until then. Any other gets a successor, with functions of its own.

#ifndef VADDR_H
#define VADDR_H

#include <stddef.h>
#include <stdint.h>

// Addresses are real pointers.
#define VADDR_ADDRESSING_REAL 0

// Addresses are pseudo-pointers into opaque buffers.
#define VADDR_ADDRESSING_PSEUDO 1

// The device runs no kernels.
#define VADDR_KERNELS_NONE 0

// Kernels come from vaddr_kernel_create.
#define VADDR_KERNELS_OPENCL_C 1

// Kernels come from vaddr_kernel_create_host.
#define VADDR_KERNELS_HOST 2

// Kernels come from vaddr_kernel_create: a subset of OpenCL C, CUDA C or PTX.
#define VADDR_KERNELS_CUDA 3

// float
#define VADDR_TYPE_F32 0

// double
#define VADDR_TYPE_F64 1

// int32_t
#define VADDR_TYPE_I32 2

// int64_t
#define VADDR_TYPE_I64 3

// uint32_t
#define VADDR_TYPE_U32 4

// uint64_t
#define VADDR_TYPE_U64 5

// IEEE's half. It is combined in single precision and rounded once, on any device.
#define VADDR_TYPE_F16 6

// bfloat16, likewise.
#define VADDR_TYPE_BF16 7

// Integers wrap.
#define VADDR_REDUCE_SUM 0

// A NaN beats any number.
#define VADDR_REDUCE_MAX 1

// A NaN beats any number.
#define VADDR_REDUCE_MIN 2

// The sum over the number of members. For integers the sum wraps, and the quotient is rounded toward zero.
#define VADDR_REDUCE_AVG 3

// The limits are those in the struct, and there is no encoding.
#define VADDR_PROFILE_CUSTOM 0

// Toshiba Visconti: 16 buffers, and offsets below 256 MiB.
#define VADDR_PROFILE_VISCONTI 1

// Visconti's DNN unit: 15 buffers.
#define VADDR_PROFILE_VISCONTI_DNN 2

// The kind that the kernel's signature declares.
#define VADDR_ARG_AUTO 0

// A value, of which only the size is checked.
#define VADDR_ARG_SCALAR 1

// __local memory; after the arguments of a CUDA C or PTX kernel, its dynamic shared memory.
#define VADDR_ARG_LOCAL 2

// A pointer that the kernel only reads through.
#define VADDR_ARG_READ 3

// A pointer that the kernel only writes through.
#define VADDR_ARG_WRITE 4

// A pointer that the kernel reads and writes through.
#define VADDR_ARG_READ_WRITE 5

// A pointer, whose access follows from the source of OpenCL C. In other kernels it is a read if it is const.
#define VADDR_ARG_POINTER 6

// An image or a sampler; `value` points at its handle.
#define VADDR_ARG_HANDLE 7

// An integer, which is refused for a floating-point parameter.
#define VADDR_ARG_INTEGER 8

// A float or a double, which is refused for an integer parameter.
#define VADDR_ARG_FLOAT 9

// A pointer through which the kernel writes all of `extent`, which must be stated, and reads nothing that it has not
// written. If that is all of a spilled allocation, its old contents need not come back.
#define VADDR_ARG_OVERWRITE 10

// A pointer to 16-bit integers. Add one VADDR_POINTEE_* to a pointer's kind with `|`, and a launch
// refuses the pointer if the kernel declares one to numbers of another size or class. Signedness
// does not count, and pointers to bytes, vectors and structs fit all.
#define VADDR_POINTEE_I16 256

// A pointer to 32-bit integers.
#define VADDR_POINTEE_I32 512

// A pointer to 64-bit integers.
#define VADDR_POINTEE_I64 768

// A pointer to floats.
#define VADDR_POINTEE_F32 1024

// A pointer to doubles.
#define VADDR_POINTEE_F64 1280

// A pointer to halves. It also passes for one to 16-bit integers, and the reverse.
#define VADDR_POINTEE_F16 1536

// A pointer to bfloat16s, likewise.
#define VADDR_POINTEE_BF16 1792

// Add it with `|` to the kind of a pointer after the kernel's own arguments. That pointer is not passed: it declares
// memory that the kernel reaches through a stored pointer, to order the launch by it. The flag needs real pointers.
#define VADDR_ARG_INDIRECT 65536

// Success.
#define VADDR_OK 0

// A null argument, or a malformed spec, grid or kernel argument.
#define VADDR_ERROR_INVALID_INPUT 1

// The driver or the device is absent.
#define VADDR_ERROR_NO_DEVICE 2

// The device cannot do this, or cannot do it correctly.
#define VADDR_ERROR_UNSUPPORTED 3

// The budget, the device or the host has no room.
#define VADDR_ERROR_OUT_OF_MEMORY 4

// The request exceeds the device's largest buffer, or a job's profile.
#define VADDR_ERROR_TOO_LARGE 5

// The device address is 0.
#define VADDR_ERROR_NULL 6

// The address was never handed out.
#define VADDR_ERROR_UNALLOCATED 7

// The address has been freed.
#define VADDR_ERROR_FREED 8

// The address or handle belongs to another device.
#define VADDR_ERROR_FOREIGN 9

// The range starts before its allocation or ends after it.
#define VADDR_ERROR_OUT_OF_BOUNDS 10

// The call needs the start of an allocation.
#define VADDR_ERROR_INTERIOR 11

// Rust code owns the allocation.
#define VADDR_ERROR_OWNED 12

// A pointer argument is not aligned for its pointee.
#define VADDR_ERROR_MISALIGNED 13

// The kernel source did not compile, or has no kernel of that name.
#define VADDR_ERROR_BUILD 14

// Work that was already queued failed.
#define VADDR_ERROR_EXECUTION 15

// A driver call failed.
#define VADDR_ERROR_DRIVER 16

// A fault in vaddr itself.
#define VADDR_ERROR_INTERNAL 17

// A file could not be opened, read or written.
#define VADDR_ERROR_IO 18

// A device with its own address space and pool.
typedef struct vaddr_device vaddr_device;

// A point in a stream. Memory is ordered without events; use them for anything else.
typedef struct vaddr_event vaddr_event;

// Streams on any mix of devices, which combine and spread buffers together. A collective works in place on
// `count` elements, with one address for each of this process's streams, and is queued on them all. Every member gets the same bits.
typedef struct vaddr_group vaddr_group;

// Host memory for transfers, page-locked where the driver offers that. One thread at a time may use the handle.
typedef struct vaddr_host_buffer vaddr_host_buffer;

// Keeps the memory of an accelerator's job in place.
typedef struct vaddr_job vaddr_job;

// A kernel of one device.
typedef struct vaddr_kernel vaddr_kernel;

// One member of a group, for one thread at a time. A call returns once every member in this process has made its own and the collective is
// queued, and all get the same outcome. Calls that differ in kind, count, type or operation fail.
typedef struct vaddr_member vaddr_member;

// Keeps a range in place, and orders the foreign work on it.
typedef struct vaddr_pin vaddr_pin;

// A named part of a stream's work, such as a step or a layer.
typedef struct vaddr_span vaddr_span;

// An in-order queue of work on one device.
typedef struct vaddr_stream vaddr_stream;

// An address. By default it is the real pointer on the CPU and CUDA, and on OpenCL the host cannot dereference it.
// Arithmetic is in bytes, and 0 is null.
typedef uint64_t vaddr_t;

// The fixed facts of a device.
typedef struct vaddr_properties {
  // Valid until the device handle is closed.
  const char *name;
  // The cl_context or CUcontext, or NULL. No reference is taken for the caller.
  void *raw_context;
  // The cl_device_id, or the CUdevice as a pointer, or NULL.
  void *raw_device;
  // One of VADDR_ADDRESSING_*.
  uint32_t addressing;
  // One of VADDR_KERNELS_*.
  uint32_t kernels;
  // The alignment of every allocation.
  uint64_t alignment;
  // The largest allocation.
  uint64_t max_buffer_bytes;
  uint64_t reserved[8];
} vaddr_properties;

// A device's counts at one moment.
typedef struct vaddr_stats {
  uint64_t live_allocations;
  // As requested.
  uint64_t live_bytes;
  uint64_t peak_live_bytes;
  // Held from the driver.
  uint64_t reserved_bytes;
  uint64_t peak_reserved_bytes;
  uint64_t budget_bytes;
  // Adopted memory, which the other counts leave out.
  uint64_t adopted_bytes;
  uint64_t driver_allocations;
  uint64_t driver_frees;
  // The bytes so far that compaction has moved, that were spilled to the host, and that were restored.
  uint64_t moved_bytes;
  uint64_t spilled_bytes;
  uint64_t restored_bytes;
  // The part of live_bytes that is not on the device now, but in the host's memory or in a file.
  uint64_t absent_bytes;
  // The host's memory for spilled bytes and for copies of unchanged restored memory, and the host memory through which
  // queued copies and fills reach the device.
  uint64_t host_bytes;
  // How often a call has used spilled memory that was not yet on its way back, and memory that was.
  uint64_t demand_misses;
  uint64_t prefetch_hits;
  // How long calls have been blocked while room was made or memory moved, with the kernels that the moves waited for.
  uint64_t wait_nanos;
  // How long streams have stood idle, waiting for memory. It is measured only with the option `trace`.
  uint64_t idle_nanos;
  // The parts of absent_bytes that lie in the folder of the option `spill-dir`, and in mapped files.
  uint64_t folder_bytes;
  uint64_t mapped_bytes;
  // The space that the device holds in that folder, used or not.
  uint64_t disk_bytes;
  // The bytes so far that were written to that folder, and that were read from it and from mapped files.
  uint64_t file_written_bytes;
  uint64_t file_read_bytes;
  uint64_t reserved[1];
} vaddr_stats;

// Returns NULL, or a failure's message for the stream's next sync. The function must not throw, or use or wait for
// a device, though it may free memory and destroy handles. On CUDA it must not destroy a stream or end a pin.
typedef const char *(*vaddr_callback)(void *user);

// A launch's shape, as a host function gets it.
typedef struct vaddr_grid {
  uint32_t dims;
  // 1 beyond `dims`.
  size_t global[3];
  // All 0 if none was given, and else 1 beyond `dims`.
  size_t local[3];
} vaddr_grid;

// Runs a whole launch, on the stream's thread. `args[i]` points at argument i: a host pointer, a
// value's bytes, or a size_t for local memory. The function returns NULL, or a failure's message for the
// stream's next sync. It must not throw, and must not wait for its own device.
typedef const char *(*vaddr_host_function)(void *user,
                                           const struct vaddr_grid *grid,
                                           const void *const *args);

// Releases a host function's `user` pointer, on any thread.
typedef void (*vaddr_release_function)(void *user);

// One parameter of a host function.
typedef struct vaddr_param {
  // VADDR_ARG_SCALAR, _INTEGER, _FLOAT, _LOCAL, _READ, _WRITE or _READ_WRITE. The last three may
  // include a VADDR_POINTEE_*.
  uint32_t kind;
  // A value's size; for a pointer, the alignment that it needs, or 0.
  size_t size;
} vaddr_param;

// All the fixed facts of a device. A number that is not known is 0.
typedef struct vaddr_device_info {
  // The spec to pass to vaddr_device_open, or "" for an adopted context.
  const char *spec;
  const char *name;
  // The driver or platform, with its version.
  const char *driver;
  // One of VADDR_ADDRESSING_*.
  uint32_t addressing;
  // One of VADDR_KERNELS_*.
  uint32_t kernels;
  // 1 if kernels run on CPU cores.
  uint32_t is_cpu;
  // In the list, how many one-core parts it has. Their specs are its own with ".0", ".1" and so on.
  uint32_t sub_devices;
  // Cores or multiprocessors.
  uint64_t compute_units;
  // The most work-items of a group, in all and in each dimension. A kernel may allow fewer.
  uint64_t max_group_items;
  uint64_t max_group_sizes[3];
  // The local or shared memory of a group.
  uint64_t local_memory_bytes;
  uint64_t memory_bytes;
  // The largest allocation that is not reserved.
  uint64_t max_buffer_bytes;
  // The alignment of every allocation.
  uint64_t alignment;
  uint64_t reserved[8];
} vaddr_device_info;

// The limits on the memory that an accelerator can address in one job.
typedef struct vaddr_profile {
  // One of VADDR_PROFILE_*. Only VADDR_PROFILE_CUSTOM reads the other fields.
  uint32_t kind;
  uint32_t max_buffers;
  uint64_t max_offset;
} vaddr_profile;

// A range of a job. A list of regions of interest is a run of these.
typedef struct vaddr_job_range {
  vaddr_t addr;
  uint64_t bytes;
  // The accelerator's access: VADDR_ARG_READ, VADDR_ARG_WRITE or VADDR_ARG_READ_WRITE.
  uint32_t access;
} vaddr_job_range;

// A buffer in a job's table.
typedef struct vaddr_job_entry {
  // A file descriptor on a dmabuf device, a cl_mem on OpenCL.
  uint64_t buffer;
  // The combined access of its ranges.
  uint32_t access;
} vaddr_job_entry;

// Where a range starts.
typedef struct vaddr_job_location {
  // The index of the range's buffer in the table.
  size_t index;
  uint64_t offset;
} vaddr_job_location;

// A job's table, and a location for each range. Valid until the job is destroyed.
typedef struct vaddr_job_layout {
  const struct vaddr_job_entry *table;
  size_t table_count;
  const struct vaddr_job_location *locations;
  size_t location_count;
} vaddr_job_layout;

// The same in the profile's format. Valid until the job is destroyed.
typedef struct vaddr_job_encoded {
  const uint8_t *table;
  size_t table_bytes;
  const uint32_t *addresses;
  size_t address_count;
} vaddr_job_encoded;

// One kernel argument.
typedef struct vaddr_arg {
  // Points at a vaddr_t or at a scalar's bytes, or is NULL for __local memory.
  const void *value;
  // The size of the data that `value` points at, or of the __local memory.
  size_t size;
  // One of VADDR_ARG_*. A pointer's kind, other than AUTO, may include a VADDR_POINTEE_*.
  uint32_t kind;
  // The bytes used behind a pointer, which are then checked; or 0 if not stated.
  uint64_t extent;
} vaddr_arg;

// A whole allocation.
typedef struct vaddr_range {
  vaddr_t base;
  uint64_t size;
} vaddr_range;

// Where a pinned range is. The handles are good until the pin is destroyed.
typedef struct vaddr_place {
  // The cl_mem; on the CPU, a host pointer.
  void *buffer;
  // The pinned address's distance from the start of `buffer`, in bytes.
  uint64_t offset;
  // The cl_command_queue to enqueue on; NULL on the CPU.
  void *queue;
} vaddr_place;

// The numbers of a call that needed more than a device's budget or its largest buffer.
typedef struct vaddr_shortage {
  // The least that was lacking, or 0 if gaps, pins or the driver were in the way.
  uint64_t short_bytes;
  // The budget, or for `VADDR_ERROR_TOO_LARGE` the largest buffer. The other counts are then 0.
  uint64_t limit_bytes;
  // The live bytes that had storage.
  uint64_t live_bytes;
  // The part of those that could not move.
  uint64_t pinned_bytes;
  // The bytes that were held from the driver.
  uint64_t reserved_bytes;
} vaddr_shortage;

// Carries messages between the processes of a group, as MPI_Isend, MPI_Irecv and MPI_Testall do. <vaddr/mpi.h> has one for MPI.
//
// The group calls its functions from various threads, one at a time, and each returns 0 for success. Messages between two
// processes must arrive in order. Each has the length that its receiver expects, which is from 1 byte to 16 MiB. A function that
// fails must leave no message under way, and should end the job, since the other processes would wait for ever.
typedef struct vaddr_transport {
  // The first argument of each function.
  void *context;
  // This process's number, from 0.
  uint32_t rank;
  // The number of processes.
  uint32_t size;
  // Null, or why the transport cannot serve a group. The creating thread then uses it only to tell the other processes.
  const char *refusal;
  // Starts to send.
  int (*send)(void *context, uint32_t to, const void *bytes, uint64_t len_bytes);
  // Starts to receive.
  int (*receive)(void *context, uint32_t from, void *bytes, uint64_t len_bytes);
  // Sets `is_done` to whether every message that was started has ended. The group polls, and pauses between its calls.
  int (*test)(void *context, int *is_done);
  // The last call, or null. It should not wait. A last message to and from each process may be under way, in static memory,
  // and those that were sent must still arrive.
  void (*release)(void *context);
} vaddr_transport;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// C = alpha * op(A) * op(B) + beta * C, where C is m by n and op(A) is m by k. Where beta is 0, C need not hold numbers.
//
// In all BLAS routines, matrices are row-major, a transpose is 0 or 1, and counts, leading dimensions, strides and steps
// are in elements. Every operand is checked in full before anything is queued. An input may overlap the output.
int vaddr_sgemm(struct vaddr_stream *stream,
                int transpose_a,
                int transpose_b,
                uint64_t m,
                uint64_t n,
                uint64_t k,
                float alpha,
                vaddr_t a,
                uint64_t lda,
                vaddr_t b,
                uint64_t ldb,
                float beta,
                vaddr_t c,
                uint64_t ldc);

// vaddr_sgemm in double precision.
int vaddr_dgemm(struct vaddr_stream *stream,
                int transpose_a,
                int transpose_b,
                uint64_t m,
                uint64_t n,
                uint64_t k,
                double alpha,
                vaddr_t a,
                uint64_t lda,
                vaddr_t b,
                uint64_t ldb,
                double beta,
                vaddr_t c,
                uint64_t ldc);

// vaddr_sgemm for `count` matrices of each operand, which start a stride apart. An input with a stride of 0 serves all.
int vaddr_sgemm_strided_batched(struct vaddr_stream *stream,
                                int transpose_a,
                                int transpose_b,
                                uint64_t m,
                                uint64_t n,
                                uint64_t k,
                                float alpha,
                                vaddr_t a,
                                uint64_t lda,
                                uint64_t stride_a,
                                vaddr_t b,
                                uint64_t ldb,
                                uint64_t stride_b,
                                float beta,
                                vaddr_t c,
                                uint64_t ldc,
                                uint64_t stride_c,
                                uint64_t count);

// vaddr_sgemm_strided_batched in double precision.
int vaddr_dgemm_strided_batched(struct vaddr_stream *stream,
                                int transpose_a,
                                int transpose_b,
                                uint64_t m,
                                uint64_t n,
                                uint64_t k,
                                double alpha,
                                vaddr_t a,
                                uint64_t lda,
                                uint64_t stride_a,
                                vaddr_t b,
                                uint64_t ldb,
                                uint64_t stride_b,
                                double beta,
                                vaddr_t c,
                                uint64_t ldc,
                                uint64_t stride_c,
                                uint64_t count);

// y = alpha * op(A) * x + beta * y, where A itself is m by n. A step is at least 1.
int vaddr_sgemv(struct vaddr_stream *stream,
                int transpose,
                uint64_t m,
                uint64_t n,
                float alpha,
                vaddr_t a,
                uint64_t lda,
                vaddr_t x,
                uint64_t incx,
                float beta,
                vaddr_t y,
                uint64_t incy);

// vaddr_sgemv in double precision.
int vaddr_dgemv(struct vaddr_stream *stream,
                int transpose,
                uint64_t m,
                uint64_t n,
                double alpha,
                vaddr_t a,
                uint64_t lda,
                vaddr_t x,
                uint64_t incx,
                double beta,
                vaddr_t y,
                uint64_t incy);

// y = alpha * x + y.
int vaddr_saxpy(struct vaddr_stream *stream,
                uint64_t n,
                float alpha,
                vaddr_t x,
                uint64_t incx,
                vaddr_t y,
                uint64_t incy);

// vaddr_saxpy in double precision.
int vaddr_daxpy(struct vaddr_stream *stream,
                uint64_t n,
                double alpha,
                vaddr_t x,
                uint64_t incx,
                vaddr_t y,
                uint64_t incy);

// x = alpha * x.
int vaddr_sscal(struct vaddr_stream *stream,
                uint64_t n,
                float alpha,
                vaddr_t x,
                uint64_t incx);

// vaddr_sscal in double precision.
int vaddr_dscal(struct vaddr_stream *stream,
                uint64_t n,
                double alpha,
                vaddr_t x,
                uint64_t incx);

// The sum of the products of x and y. The call waits for the result, and reports queued failures as a read does.
int vaddr_sdot(struct vaddr_stream *stream,
               uint64_t n,
               vaddr_t x,
               uint64_t incx,
               vaddr_t y,
               uint64_t incy,
               float *out);

// vaddr_sdot in double precision.
int vaddr_ddot(struct vaddr_stream *stream,
               uint64_t n,
               vaddr_t x,
               uint64_t incx,
               vaddr_t y,
               uint64_t incy,
               double *out);

// The sum of the magnitudes of x. The call waits as vaddr_sdot does.
int vaddr_sasum(struct vaddr_stream *stream,
                uint64_t n,
                vaddr_t x,
                uint64_t incx,
                float *out);

// vaddr_sasum in double precision.
int vaddr_dasum(struct vaddr_stream *stream,
                uint64_t n,
                vaddr_t x,
                uint64_t incx,
                double *out);

// Opens KIND[:INDEX][,option=value]..., such as "cpu" or "opencl:0,budget=2GiB".
int vaddr_device_open(const char *spec, struct vaddr_device **out);

// Opens a device on the caller's cl_context and cl_device_id, and holds a reference to each until
// it closes. `options` are a spec's, or NULL.
int vaddr_device_adopt_opencl(void *context,
                              void *device,
                              const char *options,
                              struct vaddr_device **out);

// Releases the handle. The device closes once its streams, kernels, events and pins are released
// too; that last release waits for queued work, and frees the remaining allocations.
int vaddr_device_close(struct vaddr_device *device);

// The device's name, limits and raw handles.
int vaddr_device_properties(struct vaddr_device *device, struct vaddr_properties *out);

// The current counts.
int vaddr_device_stats(struct vaddr_device *device, struct vaddr_stats *out);

// Waits for the work of all its streams, destroyed ones too, and reports the first failure of one of them.
int vaddr_device_sync(struct vaddr_device *device);

// Sets the peaks of `vaddr_device_stats` to the current counts.
int vaddr_device_reset_peaks(struct vaddr_device *device);

// Gives every empty block back to the driver, waiting for its queued work. Small parts of ranges are first moved together.
int vaddr_device_trim(struct vaddr_device *device);

// Moves at most `most_bytes` out of sparse blocks, and gives those back with all empty ones. Addresses
// stay valid. `out` gets the bytes moved. The call waits for the queued work on those blocks.
int vaddr_device_compact(struct vaddr_device *device,
                         uint64_t most_bytes,
                         uint64_t *out);

// Changes the most that the device holds from the driver. For a lower budget the call releases idle memory, compacts
// and, with spill=on, spills. If what cannot leave does not fit, it fails and the old budget stays.
int vaddr_device_set_budget(struct vaddr_device *device,
                            uint64_t budget_bytes);

// Where the device's memory is, as JSON. Release it with vaddr_string_destroy.
int vaddr_device_report(struct vaddr_device *device, char **out);

// Releases an unchanged string from vaddr_device_report, or NULL.
int vaddr_string_destroy(char *string);

// Gives the whole buffer behind a descriptor an address on a dmabuf device, which keeps a duplicate until
// the address is freed. The file must not shrink. To export a range, make a job of it.
int vaddr_adopt_descriptor(struct vaddr_device *device,
                           int fd,
                           vaddr_t *out);

// Creates a zeroed buffer from a dmabuf device's source, outside its pool and budget. Close it yourself.
int vaddr_dmabuf_create(struct vaddr_device *device,
                        uint64_t bytes,
                        int *out);

// Marks the end of the work submitted so far, and has the driver start it.
int vaddr_event_record(struct vaddr_stream *stream, struct vaddr_event **out);

// As vaddr_event_record, for an event that notes when the stream reaches it. Other calls pay nothing for that.
int vaddr_event_record_timed(struct vaddr_stream *stream,
                             struct vaddr_event **out);

// Waits for two timed events of one device, and gives the nanoseconds between them, or 0 if `end` came first.
int vaddr_event_elapsed(struct vaddr_event *start,
                        struct vaddr_event *end,
                        uint64_t *out);

// Queues a function, which another thread calls once, after the stream's earlier work and before its later work.
// The function is never called if this call fails.
int vaddr_stream_call(struct vaddr_stream *stream,
                      vaddr_callback function,
                      void *user);

// Gives 1 if the work before the event has ended, else 0. Never blocks.
int vaddr_event_is_done(struct vaddr_event *event, int *out);

// Blocks until the work before the event has ended.
int vaddr_event_wait(struct vaddr_event *event);

// Makes the stream's later work wait for the event. For another device's event, the caller waits, unless both are CUDA devices.
int vaddr_stream_wait_for(struct vaddr_stream *stream,
                          struct vaddr_event *event);

// Releases the event.
int vaddr_event_destroy(struct vaddr_event *event);

// A member's rank is its place in `streams`. The group keeps them alive.
int vaddr_group_create(uint32_t count,
                       struct vaddr_stream *const *streams,
                       struct vaddr_group **out);

// Releases the group without waiting. Queued work still runs, and the process then leaves the group.
int vaddr_group_destroy(struct vaddr_group *group);

// Leaves every buffer with the combination of all. `type` is a VADDR_TYPE_*, and `op` a VADDR_REDUCE_*.
int vaddr_all_reduce(struct vaddr_group *group,
                     const vaddr_t *addrs,
                     uint64_t count,
                     uint32_t type,
                     uint32_t op);

// Leaves each member's share with the combination of all, and partial results in the rest.
int vaddr_reduce_scatter(struct vaddr_group *group,
                         const vaddr_t *addrs,
                         uint64_t count,
                         uint32_t type,
                         uint32_t op);

// The first of the `count` elements that are a member's share. A share ends where the next rank's starts, and the rank
// after the last starts at `count`.
int vaddr_group_share(struct vaddr_group *group,
                      uint32_t rank,
                      uint64_t count,
                      uint64_t *out);

// Copies each member's share to the same place in all other buffers. An element has 1, 2, 4, 8 or 16 bytes.
int vaddr_all_gather(struct vaddr_group *group,
                     const vaddr_t *addrs,
                     uint64_t count,
                     uint64_t element_bytes);

// Copies the buffer of the member `root` to all others.
int vaddr_broadcast(struct vaddr_group *group,
                    const vaddr_t *addrs,
                    uint64_t bytes,
                    uint32_t root);

// Writes the three global offsets of a launch to `out`. `grid` must be the very pointer that a host function was given.
int vaddr_grid_offset(const struct vaddr_grid *grid,
                      size_t *out);

// Makes a kernel of a function, for a CPU device. `user` may be NULL. `release` may be NULL, and
// else is called once the kernel is destroyed and its launches have run; not if this call fails.
int vaddr_kernel_create_host(struct vaddr_device *device,
                             const char *name,
                             vaddr_host_function function,
                             void *user,
                             vaddr_release_function release,
                             uint32_t param_count,
                             const struct vaddr_param *params,
                             struct vaddr_kernel **out);

// The number of devices of all kinds that could be opened. The list is made once. To learn why a kind is
// absent, open it.
int vaddr_device_count(uint32_t *out);

// The facts of a device in that list, without opening it. The strings stay valid for good.
int vaddr_device_info_at(uint32_t index, struct vaddr_device_info *out);

// The facts of an open device, with the effect of its options. The strings are valid until the handle is closed.
int vaddr_device_info_of(struct vaddr_device *device,
                         struct vaddr_device_info *out);

// Checks each range in full, pins it, waits for the earlier work on it, and merges the ranges of one
// buffer into one entry. The device must have pseudo-pointers. `profile` may be NULL for no limits.
// Later calls do not wait for the accelerator, so keep them off the job's ranges until it has ended.
int vaddr_job_create(struct vaddr_stream *stream,
                     const struct vaddr_profile *profile,
                     size_t range_count,
                     const struct vaddr_job_range *ranges,
                     struct vaddr_job **out);

// The table, and where each range is in it.
int vaddr_job_describe(const struct vaddr_job *job, struct vaddr_job_layout *out);

// The bytes that a Visconti driver takes: 12 for each entry, and a word for each range.
int vaddr_job_encode(const struct vaddr_job *job, struct vaddr_job_encoded *out);

// Finishes the job. The accelerator must have ended, or been stopped.
int vaddr_job_destroy(struct vaddr_job *job);

// Compiles the kernel `name` from unmodified OpenCL C; on CUDA, from a subset of that, CUDA C or
// PTX. `options` may be NULL.
int vaddr_kernel_create(struct vaddr_device *device,
                        const char *source,
                        const char *options,
                        const char *name,
                        struct vaddr_kernel **out);

// The most work-items in one of its groups, which can be fewer than the device allows, or 0 if it has no known limit.
int vaddr_kernel_max_group_items(struct vaddr_kernel *kernel,
                                 uint64_t *out);

// Releases the kernel. Launches that are already queued still run.
int vaddr_kernel_destroy(struct vaddr_kernel *kernel);

// Queues a kernel over `dims` (1 to 3) dimensions. `local` may be NULL, and so may `args` if `argc`
// is 0. The arguments are checked and copied; the kernel itself must keep within its memory.
int vaddr_launch(struct vaddr_stream *stream,
                 struct vaddr_kernel *kernel,
                 uint32_t dims,
                 const size_t *global,
                 const size_t *local,
                 uint32_t argc,
                 const struct vaddr_arg *args);

// As vaddr_launch, with the first work-item's global id in `offset`, which may be NULL. CUDA C and PTX have no
// such thing, and a host function gets it from vaddr_grid_offset.
int vaddr_launch_offset(struct vaddr_stream *stream,
                        struct vaddr_kernel *kernel,
                        uint32_t dims,
                        const size_t *offset,
                        const size_t *global,
                        const size_t *local,
                        uint32_t argc,
                        const struct vaddr_arg *args);

// Fills `out` with a member for each of the group's streams in this process, in the order of the ranks. A member works only with the
// others from the same call.
int vaddr_group_members(struct vaddr_group *group,
                        struct vaddr_member **out);

// The calls of the other members then fail, also those that are waiting. So a thread that gives up must destroy its member.
int vaddr_member_destroy(struct vaddr_member *member);

// As vaddr_all_reduce.
int vaddr_member_all_reduce(struct vaddr_member *member,
                            vaddr_t addr,
                            uint64_t count,
                            uint32_t type,
                            uint32_t op);

// As vaddr_reduce_scatter.
int vaddr_member_reduce_scatter(struct vaddr_member *member,
                                vaddr_t addr,
                                uint64_t count,
                                uint32_t type,
                                uint32_t op);

// As vaddr_all_gather.
int vaddr_member_all_gather(struct vaddr_member *member,
                            vaddr_t addr,
                            uint64_t count,
                            uint64_t element_bytes);

// As vaddr_broadcast.
int vaddr_member_broadcast(struct vaddr_member *member,
                           vaddr_t addr,
                           uint64_t bytes,
                           uint32_t root);

// Allocates memory with unspecified contents. 0 bytes get a unique address too. With spill=on a large allocation
// is paged by parts, and so may exceed the device.
int vaddr_malloc(struct vaddr_device *device,
                 uint64_t bytes,
                 vaddr_t *out);

// `alignment` is a power of two up to 512 KiB, or 0 for the device's.
int vaddr_malloc_aligned(struct vaddr_device *device,
                         uint64_t bytes,
                         uint64_t alignment,
                         vaddr_t *out);

// Like vaddr_malloc_aligned, for memory that this stream will use first. The call can at once reuse memory that
// the stream has freed, even while work on that is queued. Any stream may use the memory.
int vaddr_stream_malloc(struct vaddr_stream *stream,
                        uint64_t bytes,
                        uint64_t alignment,
                        vaddr_t *out);

// Reserves up to 2 TiB of addresses with no storage, until vaddr_free. They read as zero, and get storage as calls
// use them. Transfers, fills and copies can have any size. A kernel's pointer needs its stated extent, or else
// the bytes that the kernel's source shows it to touch, or else the whole range.
int vaddr_reserve(struct vaddr_device *device,
                  uint64_t bytes,
                  vaddr_t *out);

// Like vaddr_reserve, for a range that starts with these bytes of a file, at any offset. Writes never reach the file. A part
// is read when a call first uses it, and with `spill=on` an unwritten part is dropped and read again. With real pointers all
// of it is read at once. If the file is shortened or changed, each call that has to read it gives VADDR_ERROR_IO.
int vaddr_map_file(struct vaddr_device *device,
                   const char *path,
                   uint64_t offset,
                   uint64_t bytes,
                   vaddr_t *out);

// Declares a part of a reserved range to be one region, which must overlap no other. A region does not limit what a
// kernel can reach, except that with the real pointers of the CPU and CUDA, a pointer with no extent and an unknown
// footprint commits only its region's pages. `label` is for errors and reports. It is copied, and may be NULL.
int vaddr_set_region(struct vaddr_device *device,
                     vaddr_t addr,
                     uint64_t bytes,
                     const char *label);

// Releases the storage of a part of a reserved range, which then reads as zero again. The call is ordered as a write.
// With real pointers it waits for the earlier work on those bytes, and releases whole pages only.
int vaddr_discard(struct vaddr_stream *stream,
                  vaddr_t addr,
                  uint64_t bytes);

// Gives the caller's cl_mem an address, and holds a reference until it is freed and its queued
// work has ended. Use the cl_mem itself only under a pin, while no stream has work on it, or on
// the queue of the one stream that has. Earlier work on it must have finished, or be on a queue
// that is already adopted.
int vaddr_adopt_cl_mem(struct vaddr_device *device, void *buffer, vaddr_t *out);

// Gives the caller's host memory an address on a CPU device; the address is `start` itself. Keep
// the memory until the address is freed and the streams that used it are synced.
int vaddr_adopt_host(struct vaddr_device *device, void *start, uint64_t bytes, vaddr_t *out);

// Makes the caller's device memory known to a CUDA device, which then checks and orders its use; the
// address is `start` itself. Keep the memory until the address is freed and the streams that used it
// are synced.
int vaddr_adopt_cuda(struct vaddr_device *device,
                     vaddr_t start,
                     uint64_t bytes,
                     vaddr_t *out);

// Frees allocated, reserved or adopted memory by its start; 0 does nothing. Never waits, and queued work
// is not affected.
int vaddr_free(struct vaddr_device *device,
               vaddr_t addr);

// The allocation that holds `addr`, or ends at it. Lock-free for a good pseudo-pointer.
int vaddr_range_of(struct vaddr_device *device, vaddr_t addr, struct vaddr_range *out);

// Names the allocation that holds `addr`, for error messages. The text is copied.
int vaddr_set_label(struct vaddr_device *device, vaddr_t addr, const char *label);

// Hints that the allocation at `addr` will be used soon, and waits for no queued work. If it is spilled and can
// be made to fit, it starts to come back, at the latest in the stream's next sync. In a reserved range the hint is
// for the region at `addr`, or else for the segment there.
int vaddr_prefetch(struct vaddr_stream *stream,
                   vaddr_t addr);

// Gives the bytes from `origin` to `addr`. Unlike a subtraction, it fails with VADDR_ERROR_OUT_OF_BOUNDS if they
// lie in different allocations.
int vaddr_offset_from(struct vaddr_device *device,
                      vaddr_t addr,
                      vaddr_t origin,
                      int64_t *out);

// Pins a range for VADDR_ARG_READ, VADDR_ARG_WRITE or VADDR_ARG_READ_WRITE. Work that is enqueued
// on the place's queue until the pin is destroyed is ordered like vaddr's own. On the CPU, sync the
// stream before you dereference.
int vaddr_pin_create(struct vaddr_stream *stream,
                     vaddr_t addr,
                     uint64_t bytes,
                     uint32_t access,
                     struct vaddr_pin **out);

// The pinned range's buffer, offset and queue.
int vaddr_pin_place(struct vaddr_pin *pin, struct vaddr_place *out);

// Ends the pin. The foreign work must have been enqueued, and need not have finished.
int vaddr_pin_destroy(struct vaddr_pin *pin);

// Queues a copy of `height` rows of `width` bytes within the device. A pitch is the bytes from the start of
// one row to that of the next. The two sides may overlap.
int vaddr_copy_2d(struct vaddr_stream *stream,
                  vaddr_t dst,
                  uint64_t dst_pitch,
                  vaddr_t src,
                  uint64_t src_pitch,
                  uint64_t width,
                  uint64_t height);

// As vaddr_write, for rows as in vaddr_copy_2d.
int vaddr_write_2d(struct vaddr_stream *stream,
                   vaddr_t dst,
                   uint64_t dst_pitch,
                   const void *src,
                   uint64_t src_pitch,
                   uint64_t width,
                   uint64_t height);

// As vaddr_read, for rows as in vaddr_copy_2d.
int vaddr_read_2d(struct vaddr_stream *stream,
                  void *dst,
                  uint64_t dst_pitch,
                  vaddr_t src,
                  uint64_t src_pitch,
                  uint64_t width,
                  uint64_t height);

// Begins a span, which the device's trace shows around the calls on this thread and around their work on the stream. Spans
// should nest. Without the option `trace` a span does nothing, but must still be ended.
int vaddr_span_begin(struct vaddr_stream *stream,
                     const char *name,
                     struct vaddr_span **out);

// Ends the span and releases it.
int vaddr_span_end(struct vaddr_span *span);

// The version of the library that is loaded, such as "0.1.0".
const char *vaddr_version(void);

// The message of this thread's last failure, or "". It stays valid until the thread's next one.
const char *vaddr_last_error(void);

// Gives the numbers of this thread's last failure and returns 1, if that was a shortage on a device. Otherwise it returns 0.
int vaddr_last_shortage(struct vaddr_shortage *out);

// Creates a stream.
int vaddr_stream_create(struct vaddr_device *device, struct vaddr_stream **out);

// Wraps the caller's cl_command_queue, and holds a reference until the stream is destroyed and
// its work has ended. The caller may go on using it. An out-of-order queue is refused.
// On CUDA it wraps a CUstream or cudaStream_t, or NULL for the legacy default stream; keep that
// until this stream, its pins and its transfers are destroyed.
int vaddr_stream_adopt(struct vaddr_device *device, void *queue, struct vaddr_stream **out);

// The stream's cl_command_queue or CUstream, or NULL on the CPU. No reference is taken for the caller.
int vaddr_stream_raw_queue(struct vaddr_stream *stream,
                           void **out);

// Waits for all the work submitted so far, and reports its first failure, once.
int vaddr_stream_sync(struct vaddr_stream *stream);

// Releases the stream without waiting. Its queued work still runs.
int vaddr_stream_destroy(struct vaddr_stream *stream);

// Copies to the device. The call is done with `src` when it returns.
int vaddr_write(struct vaddr_stream *stream, vaddr_t dst, const void *src, uint64_t bytes);

// Copies from the device. `dst` holds the data on return. The call reports queued failures too,
// and that is the one case in which a failed call has written its output.
int vaddr_read(struct vaddr_stream *stream, void *dst, vaddr_t src, uint64_t bytes);

// Queues a copy within the device. The ranges may overlap.
int vaddr_copy(struct vaddr_stream *stream, vaddr_t dst, vaddr_t src, uint64_t bytes);

// Copies from the device of `src_stream` to that of `stream`. Between two devices it waits for the
// read, and queues the write.
int vaddr_copy_from(struct vaddr_stream *stream,
                    vaddr_t dst,
                    struct vaddr_stream *src_stream,
                    vaddr_t src,
                    uint64_t bytes);

// Queues a copy from the device of `src_stream` to that of `stream`, as a read on the one and a write on the
// other. Devices that share memory copy directly. Between others the data passes through at most 8 MiB of host
// memory, and the call does the waiting if one of them is a CUDA device.
int vaddr_copy_from_async(struct vaddr_stream *stream,
                          vaddr_t dst,
                          struct vaddr_stream *src_stream,
                          vaddr_t src,
                          uint64_t bytes);

// Queues repeating a pattern of any size that divides `bytes`. The pattern is copied.
int vaddr_fill(struct vaddr_stream *stream,
               vaddr_t dst,
               const void *pattern,
               size_t pattern_bytes,
               uint64_t bytes);

// Allocates zeroed host memory. It works with any device, and may outlive this one.
int vaddr_host_buffer_create(struct vaddr_device *device,
                             uint64_t bytes,
                             struct vaddr_host_buffer **out);

// The memory, aligned to 64 bytes. It never moves. Leave the bytes of a transfer alone from its start
// until vaddr_host_buffer_wait.
int vaddr_host_buffer_data(struct vaddr_host_buffer *buffer,
                           void **out);

// Queues a write of the first `bytes` of a buffer that has no other transfer.
int vaddr_write_async(struct vaddr_stream *stream,
                      vaddr_t dst,
                      struct vaddr_host_buffer *buffer,
                      uint64_t bytes);

// Queues a read into the first `bytes` of a buffer that has no other transfer.
int vaddr_read_async(struct vaddr_stream *stream,
                     struct vaddr_host_buffer *buffer,
                     vaddr_t src,
                     uint64_t bytes);

// Queues a write of `bytes` at `offset` in the buffer. A buffer can be in any number of transfers at once, on any
// streams, as long as none of them has bytes that an unfinished read is to fill.
int vaddr_write_async_at(struct vaddr_stream *stream,
                         vaddr_t dst,
                         struct vaddr_host_buffer *buffer,
                         uint64_t offset,
                         uint64_t bytes);

// Queues a read into `bytes` at `offset` in the buffer, which no unfinished transfer may have.
int vaddr_read_async_at(struct vaddr_stream *stream,
                        struct vaddr_host_buffer *buffer,
                        uint64_t offset,
                        vaddr_t src,
                        uint64_t bytes);

// Gives 1 if vaddr_host_buffer_wait would return at once, else 0.
int vaddr_host_buffer_is_done(struct vaddr_host_buffer *buffer, int *out);

// Waits for the buffer's transfers, and reports the first queued failure of their streams. The
// buffer is idle afterwards, also on failure.
int vaddr_host_buffer_wait(struct vaddr_host_buffer *buffer);

// Releases the buffer without waiting. Queued transfers still complete.
int vaddr_host_buffer_destroy(struct vaddr_host_buffer *buffer);

// Makes a group of the streams of several processes, each of which must call this, and waits for them. If one fails, all do.
// Ranks count by process, and then by stream. The group takes the transport over, also if this fails.
//
// All processes must make the same collectives in the same order, each with the addresses of its own streams. If another process
// refuses one, asks for a different one, fails or has left, each stream reports that at its next sync or read.
int vaddr_group_create_with_transport(uint32_t count,
                                      struct vaddr_stream *const *streams,
                                      const struct vaddr_transport *transport,
                                      struct vaddr_group **out);

// The number of members, in all processes.
int vaddr_group_size(struct vaddr_group *group, uint32_t *out);

// The rank of this process's first stream.
int vaddr_group_first_rank(struct vaddr_group *group, uint32_t *out);

// Stands in for a collective that this process cannot make, so that the other processes get `reason` as its error and do not wait.
// The collectives do this themselves when they refuse their arguments.
int vaddr_group_decline(struct vaddr_group *group,
                        const char *reason);

// Leaves every group that spans processes, after waiting for its queued collectives, and releases its transport. Later
// collectives of those groups fail. <vaddr/mpi.h> has MPI_Finalize call this.
int vaddr_group_leave_all(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* VADDR_H */
