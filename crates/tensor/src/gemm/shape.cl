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

// With beta = 0 the old value is not read, since it may be NaN.
void put(global T *c, T product, T beta) { *c = beta == 0 ? product : product + beta * *c; }

