// The start of each source of matrix products, for elements of type T.
#ifdef DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef struct {
    ulong batch, row, column;
} Strides;

// c is m by n, and the sums have k terms. The columns of c are neighbours, as are the rows or the columns of a and b.
typedef struct {
    ulong count, m, n, k;
    Strides a, b, c;
} Shape;

// Kernels that keep a sum in a register to its end take `resumed` and `paused`, so that several launches can add it
// with the bits of one. Unless they are null, the sums start from `resumed`, and go to `paused` instead of to c.

// With beta = 0 the old value is not read, since it may be NaN.
void put(global T *c, T product, T beta) { *c = beta == 0 ? product : product + beta * *c; }

