// The kernels of mod.rs, for elements of type T. host.rs does the same on the CPU.
#ifdef DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef struct {
    ulong count, rank;
    long first[3];
    ulong lens[8];
    long strides[8][3];
} Indexer;

typedef struct {
    ulong len;
    long strides[2];
    ulong branches;
} ReducedAxis;

#ifdef WRAPPING
#define APPLY(a, op, b) (T)((WRAPPING)(a) op(WRAPPING)(b))
T divide(T a, T b) { return b == 0 ? 0 : b < 0 && b == (T)-1 ? APPLY(0, -, a) : a / b; }
#else
#define APPLY(a, op, b) ((a)op(b))
T divide(T a, T b) { return a / b; }
#endif

T larger(T a, T b) { return b > a || b != b ? b : a; }
T smaller(T a, T b) { return b < a || b != b ? b : a; }

// Both `map` kernels pass the scalar as `b` where there is no second operand.
T combine(uint op, T a, T b, T scalar) {
    switch (op) {
    case 0: return b;
    case 1: return APPLY(a, +, b);
    case 2: return APPLY(a, -, b);
    case 3: return APPLY(a, *, b);
    case 4: return divide(a, b);
    case 5: return larger(a, b);
    case 6: return smaller(a, b);
    default: return APPLY(a, +, APPLY(scalar, *, b));
    }
}

// Sets the three offsets in `at` for element `i`.
#define LOCATE(at, indexer, i)                                                               \
    long at[3] = {indexer.first[0], indexer.first[1], indexer.first[2]};                           \
    for (ulong axis = 0, rest = i; axis < indexer.rank; axis++) {                            \
        ulong outer = axis + 1 < indexer.rank ? rest / indexer.lens[axis] : 0;                  \
        long index = rest - outer * indexer.lens[axis];                                      \
        for (int which = 0; which < 3; which++) at[which] += index * indexer.strides[axis][which]; \
        rest = outer;                                                                     \
    }

kernel void map(uint op, Indexer indexer, global T *out, global const T *a, global const T *b, T scalar) {
    ulong i = get_global_id(0);
    if (i >= indexer.count) return;
    LOCATE(at, indexer, i)
    out[at[0]] = combine(op, op == 0 ? 0 : a[at[1]], b ? b[at[2]] : scalar, scalar);
}

kernel void map_dense(uint op, Indexer indexer, global T *out, global const T *a, global const T *b, T scalar) {
    size_t i = get_global_id(0);
    if (i < indexer.count) out[i] = combine(op, op == 0 ? 0 : a[i], b ? b[i] : scalar, scalar);
}

kernel void reduce(uint op, Indexer indexer, ReducedAxis reduced, global T *out, global const T *a, global const T *b) {
    ulong i = get_global_id(0), start = i / indexer.count * reduced.branches;
    if (start >= reduced.len) return;
    LOCATE(at, indexer, i % indexer.count)
    T total = op == 1 ? a[at[1] + (long)start * reduced.strides[0]] : 0;
    for (long step = start, end = min(reduced.len, start + reduced.branches); step < end; step++) {
        T x = a[at[1] + step * reduced.strides[0]];
        if (op == 2) x = x < 0 ? APPLY(0, -, x) : x;
        if (op == 3) x = APPLY(x, *, b[at[2] + step * reduced.strides[1]]);
        total = op == 1 ? larger(total, x) : APPLY(total, +, x);
    }
    out[i] = total;
}

kernel void touch(global T *out, global const T *a, global const T *b, global T *temporary) {}
