// For CPUs, products whose result is one column. Memory limits them, so each reads the matrix once, along its lines,
// and eight lines at a time.

#define LINES 8
#define EACH_LINE(i, body) FOUR(i, 0, LINES, body) FOUR(i, 4, LINES, body)
// The elements of a vector that one work-item keeps in the first-level cache.
#define KEPT 4096

INLINE T total(Vector v) {
#if LANES == 16
    JOIN(T, 4) four = v.lo.lo + v.lo.hi + (v.hi.lo + v.hi.hi);
#elif LANES == 8
    JOIN(T, 4) four = v.lo + v.hi;
#else
    Vector four = v;
#endif
    return four.x + four.y + (four.z + four.w);
}

// The rows of a are contiguous, and one work-item takes 64 of them.
kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void gemv_rows(Shape s, T alpha, global const T *a, global const T *b, T beta, global T *c) {
    Vector x[KEPT / LANES];
    ulong batch = get_global_id(1), top = get_global_id(0) * 64, bottom = min(s.m, top + 64);
    a += batch * s.a.batch, b += batch * s.b.batch, c += batch * s.c.batch;
    for (ulong done = 0; done < s.k; done += KEPT) {
        int depth = min(s.k - done, (ulong)KEPT), whole = depth / LANES, copied = s.b.row == 1 ? whole : 0;
        for (int v = 0; v < copied; v++) x[v] = AT(b + done + v * LANES);
        for (int p = copied * LANES; p < depth; p++) ((T *)x)[p] = b[(done + p) * s.b.row];
        // The lines of one turn lie far apart, so that each goes on where it stopped and the prefetcher keeps up.
        ulong turns = (bottom - top + LINES - 1) / LINES;
        for (ulong row = top; row < top + turns; row++) {
            global const T *lines[LINES];
            Vector sums[LINES];
            EACH_LINE(i, lines[i] = a + min(row + i * turns, bottom - 1) * s.a.row + done; sums[i] = 0)
            for (int v = 0; v < whole; v++) { EACH_LINE(i, sums[i] += AT(lines[i] + v * LANES) * x[v]) }
            EACH_LINE(i, if (row + i * turns < bottom) {
                T sum = total(sums[i]);
                for (int p = whole * LANES; p < depth; p++) sum += lines[i][p] * ((T *)x)[p];
                put(c + (row + i * turns) * s.c.row, alpha * sum, done == 0 ? beta : 1);
            })
        }
    }
}

// The columns of a are contiguous, and the work-items share its rows evenly, with at most KEPT each.
kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void gemv_columns(Shape s, T alpha, global const T *a, global const T *b, T beta, global T *c,
                  global const T *resumed, global T *paused) {
    Vector sums[KEPT / LANES];
    ulong batch = get_global_id(1), share = ((s.m - 1) / get_global_size(0) / 16 + 1) * 16, top = min(s.m, get_global_id(0) * share);
    int height = min(s.m - top, share), whole = height / LANES;
    a += batch * s.a.batch + top, b += batch * s.b.batch, c += batch * s.c.batch + top * s.c.row;
    for (int v = 0; v * LANES < height; v++) sums[v] = 0;
    for (int j = 0; resumed && j < height; j++) ((T *)sums)[j] = resumed[batch * s.m + top + j];
    ulong turns = s.k / LINES;
    for (ulong p = 0; p < turns; p++) {
        global const T *lines[LINES];
        T x[LINES];
        EACH_LINE(i, lines[i] = a + (p + i * turns) * s.a.column; x[i] = b[(p + i * turns) * s.b.row])
        for (int v = 0; v < whole; v++) {
            Vector sum = sums[v];
            EACH_LINE(i, sum += AT(lines[i] + v * LANES) * x[i])
            sums[v] = sum;
        }
        for (int j = whole * LANES; j < height; j++) { EACH_LINE(i, ((T *)sums)[j] += lines[i][j] * x[i]) }
    }
    for (ulong p = turns * LINES; p < s.k; p++) {
        for (int j = 0; j < height; j++) ((T *)sums)[j] += a[p * s.a.column + j] * b[p * s.b.row];
    }
    for (int j = 0; j < height; j++) {
        if (paused) paused[batch * s.m + top + j] = ((T *)sums)[j];
        else put(c + j * s.c.row, alpha * ((T *)sums)[j], beta);
    }
}
