/* Stands between the tests and the real OpenCL library. It counts calls and references, fails the
 * call that it is told to, and can make the device pose as a 32-bit GPU. One thread uses it.
 * The shim also has the rule of Intel's newer GPUs for transfers; see `is_staged_too_soon`.
 * Every argument of these functions is an integer or a pointer, so each is passed on as a word. */
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef uintptr_t word;

int64_t shim_calls_until_failure = -1;
int64_t shim_failure_code;
int64_t shim_live_objects;
int64_t shim_source_builds;
int64_t shim_pose_as_32_bit_gpu;
/* While set, the newest command's event reports this status once it has ended. */
int64_t shim_command_status;

/* The longest fill or copy so far. */
int64_t shim_longest_command;
/* While set, a fill is refused with CL_OUT_OF_RESOURCES if the buffers hold more bytes than this. */
int64_t shim_memory_bytes;

/* While set, every event has 0 for its times. */
int64_t shim_has_no_clock;
/* The transfers that Intel's driver would have got wrong. */
int64_t shim_staged_too_soon;

enum { ALLOC_HOST_PTR = 1 << 4 };
static int64_t buffer_bytes;
static word doomed_event;
static int32_t doomed_status;

static void *real(const char *name) {
    static void *library;
    if (!library) library = dlopen("libOpenCL.so.1", RTLD_NOW);
    return dlsym(library, name);
}

static int fails(void) { return shim_calls_until_failure >= 0 && shim_calls_until_failure-- == 0; }

static void note_event(word out) {
    if (!out) return;
    shim_live_objects++;
    if (shim_command_status) {
        doomed_event = *(word *)out;
        doomed_status = (int32_t)shim_command_status;
    }
}

static void note_length(word bytes) {
    if ((int64_t)bytes > shim_longest_command) shim_longest_command = (int64_t)bytes;
}

/* The bytes that go when this reference does. Sub-buffers have none of their own, and page-locked memory is the host's. */
static int64_t own_bytes(word buffer) {
    enum { MEM_FLAGS = 0x1101, MEM_SIZE = 0x1102, MEM_PARENT = 0x1107 };
    int32_t (*info)(word, word, word, word *, word) =
        __extension__(int32_t(*)(word, word, word, word *, word)) real("clGetMemObjectInfo");
    word flags = 0, size = 0, parent = 0;
    info(buffer, MEM_FLAGS, sizeof flags, &flags, 0);
    info(buffer, MEM_SIZE, sizeof size, &size, 0);
    info(buffer, MEM_PARENT, sizeof parent, &parent, 0);
    return parent || flags & ALLOC_HOST_PTR ? 0 : (int64_t)size;
}

#define LIST1(T) T a1
#define LIST2(T) LIST1(T), T a2
#define LIST3(T) LIST2(T), T a3
#define LIST4(T) LIST3(T), T a4
#define LIST5(T) LIST4(T), T a5
#define LIST6(T) LIST5(T), T a6
#define LIST7(T) LIST6(T), T a7
#define LIST8(T) LIST7(T), T a8
#define LIST9(T) LIST8(T), T a9
#define LIST10(T) LIST9(T), T a10
#define LIST11(T) LIST10(T), T a11
#define LIST12(T) LIST11(T), T a12
#define LIST13(T) LIST12(T), T a13
#define LIST14(T) LIST13(T), T a14
#define FORWARD(R, name, n) (__extension__(R(*)(LIST##n(word))) real(#name))(LIST##n())

/* Returns a status, and runs `after` if that is success. */
#define STATUS(name, n, after)                            \
    int32_t name(LIST##n(word)) {                         \
        if (fails()) return (int32_t)shim_failure_code;   \
        int32_t status = FORWARD(int32_t, name, n);       \
        if (status == 0) { after; }                       \
        return status;                                    \
    }

/* Returns an object, and a status through its last argument. */
#define OBJECT(name, n, after)                                                   \
    word name(LIST##n(word)) {                                                   \
        if (fails()) { *(int32_t *)a##n = (int32_t)shim_failure_code; return 0; } \
        word object = FORWARD(word, name, n);                                    \
        if (object) { after; }                                                   \
        return object;                                                           \
    }

#define CREATE(name, n) OBJECT(name, n, shim_live_objects++)
#define ENQUEUE(name, n) STATUS(name, n, note_event(a##n))
#define RELEASE(name)                         \
    int32_t name(word a1) {                   \
        shim_live_objects--;                  \
        if (a1 == doomed_event) doomed_event = 0; \
        return FORWARD(int32_t, name, 1);     \
    }

enum { DEVICE_TYPE = 0x1000, DEVICE_ADDRESS_BITS = 0x100D, GPU = 4, EXECUTION_STATUS = 0x11D3 };

static void pose(uint32_t what, word value) {
    if (!shim_pose_as_32_bit_gpu || !value) return;
    if (what == DEVICE_TYPE) *(uint64_t *)value = GPU;
    if (what == DEVICE_ADDRESS_BITS) *(uint32_t *)value = 32;
}

static void doom(word event, uint32_t what, word value) {
    if (event == doomed_event && what == EXECUTION_STATUS && *(int32_t *)value == 0)
        *(int32_t *)value = doomed_status;
}

/* The latest barrier of each queue that had something to wait for. The shim keeps a reference to its event. */
static struct { word queue, event; } barriers[256];

static void note_barrier(word queue, word waits, word out) {
    size_t slot = 0;
    while (slot < 255 && barriers[slot].queue && barriers[slot].queue != queue) slot++;
    word a1 = barriers[slot].event;
    if (!(uint32_t)waits || !out) return;
    if (a1) FORWARD(int32_t, clReleaseEvent, 1);
    barriers[slot].queue = queue;
    barriers[slot].event = a1 = *(word *)out;
    FORWARD(int32_t, clRetainEvent, 1);
}

/* From Xe2 on, Intel's driver passes a transfer that has no wait list through a buffer of its own at once, even if the queue is
 * blocked. The shim counts such a transfer, and drops it, so that a read leaves the caller's bytes unfilled. */
static int is_staged_too_soon(word queue, word waits) {
    int32_t status = 0;
    for (size_t slot = 0; slot < 256 && !(uint32_t)waits; slot++) {
        word a1 = barriers[slot].event, a2 = EXECUTION_STATUS, a3 = sizeof status, a4 = (word)&status, a5 = 0;
        if (barriers[slot].queue == queue) FORWARD(int32_t, clGetEventInfo, 5);
    }
    shim_staged_too_soon += status > 0;
    return status > 0;
}

static int32_t mark(word a1, word a4) {
    word a2 = 0, a3 = 0;
    return FORWARD(int32_t, clEnqueueMarkerWithWaitList, 4);
}

/* `waits` is the length of its wait list. */
#define TRANSFER(name, n, waits)                                                                          \
    int32_t name(LIST##n(word)) {                                                                         \
        if (fails()) return (int32_t)shim_failure_code;                                                   \
        if (shim_memory_bytes && buffer_bytes > shim_memory_bytes) return -5;                             \
        int32_t status = is_staged_too_soon(a1, waits) ? mark(a1, a##n) : FORWARD(int32_t, name, n);      \
        if (status == 0) note_event(a##n);                                                                \
        return status;                                                                                    \
    }

STATUS(clGetPlatformIDs, 3, )
STATUS(clGetPlatformInfo, 5, )
STATUS(clGetDeviceIDs, 5, )
STATUS(clGetDeviceInfo, 5, pose((uint32_t)a2, a4))
STATUS(clGetEventInfo, 5, doom(a1, (uint32_t)a2, a4))
STATUS(clGetEventProfilingInfo, 5, if (shim_has_no_clock && a4) memset((void *)a4, 0, a3))
STATUS(clBuildProgram, 6, )
STATUS(clGetProgramInfo, 5, )
STATUS(clGetProgramBuildInfo, 6, )
STATUS(clGetKernelInfo, 5, )
STATUS(clGetKernelArgInfo, 6, )
STATUS(clGetKernelWorkGroupInfo, 6, )
STATUS(clSetKernelArg, 4, )
STATUS(clFlush, 1, )
STATUS(clFinish, 1, )
STATUS(clWaitForEvents, 2, )
CREATE(clCreateContext, 6)
CREATE(clCreateCommandQueue, 4)
OBJECT(clCreateBuffer, 5, shim_live_objects++; buffer_bytes += a2 & ALLOC_HOST_PTR ? 0 : (int64_t)a3)
CREATE(clCreateSubBuffer, 5)
OBJECT(clCreateProgramWithSource, 5, shim_live_objects++; shim_source_builds++)
CREATE(clCreateProgramWithBinary, 7)
CREATE(clCreateKernel, 3)
CREATE(clCreateUserEvent, 2)
STATUS(clSetUserEventStatus, 2, )
TRANSFER(clEnqueueWriteBuffer, 9, a7)
TRANSFER(clEnqueueReadBuffer, 9, a7)
STATUS(clEnqueueCopyBuffer, 9, note_event(a9); note_length(a6))
ENQUEUE(clEnqueueCopyBufferRect, 13)
TRANSFER(clEnqueueReadBufferRect, 14, a12)
TRANSFER(clEnqueueWriteBufferRect, 14, a12)
ENQUEUE(clEnqueueNDRangeKernel, 9)
ENQUEUE(clEnqueueMarkerWithWaitList, 4)
STATUS(clEnqueueBarrierWithWaitList, 4, note_event(a4); note_barrier(a1, a2, a4))
ENQUEUE(clEnqueueUnmapMemObject, 6)
OBJECT(clEnqueueMapBuffer, 10, note_event(a9))
STATUS(clGetContextInfo, 5, )
STATUS(clGetCommandQueueInfo, 5, )
STATUS(clGetMemObjectInfo, 5, )
STATUS(clRetainDevice, 1, shim_live_objects++)
STATUS(clRetainContext, 1, shim_live_objects++)
STATUS(clRetainCommandQueue, 1, shim_live_objects++)
STATUS(clRetainMemObject, 1, shim_live_objects++)
RELEASE(clReleaseDevice)
RELEASE(clReleaseContext)
RELEASE(clReleaseCommandQueue)
RELEASE(clReleaseEvent)
RELEASE(clReleaseProgram)
RELEASE(clReleaseKernel)

int32_t clEnqueueFillBuffer(LIST9(word)) {
    if (fails()) return (int32_t)shim_failure_code;
    if (shim_memory_bytes && buffer_bytes > shim_memory_bytes) return -5;
    int32_t status = FORWARD(int32_t, clEnqueueFillBuffer, 9);
    if (status == 0) note_event(a9), note_length(a6);
    return status;
}

int32_t clReleaseMemObject(word a1) {
    shim_live_objects--;
    buffer_bytes -= own_bytes(a1);
    return FORWARD(int32_t, clReleaseMemObject, 1);
}
