// layers.cl as host functions. One call runs every turn of a loop.
#include <float.h>
#include <math.h>

#define KERNEL(name) void vaddr_caffe_##name
#define EACH(i) for (int i = 0; i < count; i++)
#define EACH_ROW EACH
#define LANES 1
#define LANE 0

#define global
#define uint unsigned
#define ulong unsigned long long
#define exp expf
#define log logf
#define pow powf

static inline int min(int a, int b) { return a < b ? a : b; }
static inline int max(int a, int b) { return a > b ? a : b; }

#include "layers.cl"
