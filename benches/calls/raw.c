// The calls in raw OpenCL. They ask for no events, and have no crowd.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "serve.h"

#define SYNC OK(clFinish(queue))

static cl_context context;
static cl_command_queue queue;
static cl_kernel empty, axpy, scal, dot;
static cl_mem x, y;
static cl_event ended;
static void *host;

static void prepare(size_t bytes, size_t crowd, const char *source) {
  (void)crowd;
  cl_platform_id platform;
  cl_device_id device;
  OK(clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
  context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  queue = clCreateCommandQueue(context, device, 0, NULL);
  cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
  OK(clBuildProgram(program, 0, NULL, "", NULL, NULL));
  empty = clCreateKernel(program, "empty", NULL), axpy = clCreateKernel(program, "axpy", NULL);
  scal = clCreateKernel(program, "scal", NULL), dot = clCreateKernel(program, "dot_", NULL);
  host = memset(malloc(bytes), 0, bytes);
  x = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, host, NULL);
  y = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, host, NULL);
  OK(clEnqueueMarkerWithWaitList(queue, 0, NULL, &ended) || clFinish(queue));
}

static void launch(cl_kernel kernel, size_t items) {
  OK(clSetKernelArg(kernel, 0, sizeof y, &y) || clSetKernelArg(kernel, 1, sizeof x, &x));
  OK(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, items == 1 ? &items : NULL, 0, NULL, NULL));
}

static int run(const char *call, size_t bytes, size_t repeats) {
  const size_t origin[3] = {0, 0, 0}, rows[3] = {32, bytes / 64, 1};
  float one = 1;
  cl_event event;
  CALL("launch", launch(empty, 1))
  CALL("launch_in_range", launch(empty, 1))
  CALL("fill", OK(clEnqueueFillBuffer(queue, y, &one, 4, 0, bytes, 0, NULL, NULL)))
  CALL("fill_in_range", OK(clEnqueueFillBuffer(queue, y, &one, 4, 0, bytes, 0, NULL, NULL)))
  CALL("copy", OK(clEnqueueCopyBuffer(queue, x, y, 0, 0, bytes, 0, NULL, NULL)))
  CALL("copy_2d", OK(clEnqueueCopyBufferRect(queue, x, y, origin, origin, rows, 64, 0, 64, 0, 0, NULL, NULL)))
  CALL("write", OK(clEnqueueWriteBuffer(queue, y, CL_TRUE, 0, bytes, host, 0, NULL, NULL)))
  CALL("read", OK(clEnqueueReadBuffer(queue, x, CL_TRUE, 0, bytes, host, 0, NULL, NULL)))
  CALL("write_2d", OK(clEnqueueWriteBufferRect(queue, y, CL_TRUE, origin, origin, rows, 64, 0, 64, 0, host, 0, NULL, NULL)))
  CALL("read_2d", OK(clEnqueueReadBufferRect(queue, x, CL_TRUE, origin, origin, rows, 64, 0, 64, 0, host, 0, NULL, NULL)))
  CALL("write_async", OK(clEnqueueWriteBuffer(queue, y, CL_FALSE, 0, bytes, host, 0, NULL, NULL) || clFlush(queue)))
  CALL("read_async", OK(clEnqueueReadBuffer(queue, x, CL_FALSE, 0, bytes, host, 0, NULL, &event) || clWaitForEvents(1, &event) || clReleaseEvent(event)))
  CALL("record", OK(clEnqueueMarkerWithWaitList(queue, 0, NULL, &event) || clFlush(queue) || clReleaseEvent(event)))
  CALL("wait_for", OK(clEnqueueBarrierWithWaitList(queue, 1, &ended, NULL)))
  CALL("sync", SYNC)
  CALL("axpy", launch(axpy, bytes / 4))
  CALL("scal", launch(scal, bytes / 4))
  CALL("dot", launch(dot, bytes / 4); OK(clEnqueueReadBuffer(queue, y, CL_TRUE, 0, 4, &one, 0, NULL, NULL)))
  CALL("allocate", OK(clReleaseMemObject(clCreateBuffer(context, 0, bytes, NULL, NULL))))
  return 0;
}
