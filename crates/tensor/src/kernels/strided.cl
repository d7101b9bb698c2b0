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

// An input is either `out` itself or apart from it, which a compiler's own check for overlap would refuse.
#if RUN > 1 && defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#define APART _Pragma("clang loop vectorize(assume_safety)")
#else
#define APART
#endif

// A work-item takes RUN elements. Each operation has loops of its own, so that those can vectorise.
#define DENSE(op)                                                                                      \
    case op:                                                                                           \
        if (b) { APART for (size_t i = first; i < end; i++) out[i] = combine(op, a[i], b[i], scalar); } \
        else { APART for (size_t i = first; i < end; i++) out[i] = combine(op, a[i], scalar, scalar); } \
        break;

kernel void map_dense(uint op, ulong count, global T *out, global const T *a, global const T *b, T scalar) {
    size_t first = get_global_id(0) * RUN, end = min((ulong)first + RUN, count);
    switch (op) { DENSE(0) DENSE(1) DENSE(2) DENSE(3) DENSE(4) DENSE(5) DENSE(6) DENSE(7) }
}

// A compiler may not reorder a sum, so LANES of them grow side by side, and are added at the end.
#define LANES 16
#define SUM(term, x_step, y_step)                                                             \
    {                                                                                         \
        for (long step = 0; step < whole; step += LANES) {                                    \
            _Pragma("unroll") for (int lane = 0; lane < LANES; lane++) {                      \
                T x = xs[(step + lane) * (x_step)], y = ys[(step + lane) * (y_step)];         \
                sums[lane] = APPLY(sums[lane], +, term);                                      \
            }                                                                                 \
        }                                                                                     \
        for (long step = whole; step < len; step++) {                                         \
            T x = xs[step * (x_step)], y = ys[step * (y_step)];                               \
            total = APPLY(total, +, term);                                                    \
        }                                                                                     \
    }
#define FOLD(half_) _Pragma("unroll") for (int lane = 0; lane < half_; lane++) sums[lane] = APPLY(sums[lane], +, sums[lane + half_]);
#define SUM_OF(term) if (x_step == 1 && y_step == 1) SUM(term, 1, 1) else SUM(term, x_step, y_step)

kernel void reduce(uint op, Indexer indexer, ReducedAxis reduced, global T *out, global const T *a, global const T *b) {
    for (ulong i = get_global_id(0) * OUTPUTS, left = OUTPUTS; left > 0; i++, left--) {
        ulong part = indexer.count == 1 ? i : i / indexer.count, start = part * reduced.branches;
        if (start >= reduced.len) return;
        LOCATE(at, indexer, i - part * indexer.count)
        long x_step = reduced.strides[0], y_step = reduced.strides[1];
        long len = min(reduced.len - start, reduced.branches), whole = len / LANES * LANES;
        global const T *xs = a + at[1] + (long)start * x_step, *ys = b + at[2] + (long)start * y_step;
        T total = op == 1 ? xs[0] : 0, sums[LANES] = {0};
        if (op == 1) for (long step = 1; step < len; step++) total = larger(total, xs[step * x_step]);
        if (op == 0) { SUM_OF(x) }
        if (op == 2) { SUM_OF(x < 0 ? APPLY(0, -, x) : x) }
        if (op == 3) { SUM_OF(APPLY(x, *, y)) }
        if (op != 1) {
            FOLD(8) FOLD(4) FOLD(2) FOLD(1)
            total = APPLY(total, +, sums[0]);
        }
        out[i] = total;
    }
}

kernel void touch(global T *out, global const T *a, global const T *b, global T *temporary) {}
