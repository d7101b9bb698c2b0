// For GPUs, products whose result is one column. In both kernels, neighbouring work-items read neighbouring elements.

// One work-item for each element of the result.
kernel void gemv_items(Shape s, T alpha, global const T *a, global const T *b, T beta, global T *c,
                       global const T *resumed, global T *paused) {
    ulong batch = get_global_id(0) / s.m, row = get_global_id(0) % s.m;
    if (batch >= s.count) return;
    a += batch * s.a.batch + row * s.a.row, b += batch * s.b.batch;
    T sum = resumed ? resumed[get_global_id(0)] : 0;
    for (ulong p = 0; p < s.k; p++) sum += a[p * s.a.column] * b[p * s.b.row];
    if (paused) paused[get_global_id(0)] = sum;
    else put(c + batch * s.c.batch + row * s.c.row, alpha * sum, beta);
}

// One group for each, where the rows of a are long and contiguous.
kernel __attribute__((reqd_work_group_size(64, 1, 1)))
void gemv_groups(Shape s, T alpha, global const T *a, global const T *b, T beta, global T *c,
                 global const T *resumed, global T *paused) {
    local T sums[64];
    uint lane = get_local_id(0);
    ulong batch = get_group_id(0) / s.m, row = get_group_id(0) % s.m;
    a += batch * s.a.batch + row * s.a.row, b += batch * s.b.batch;
    T sum = resumed ? resumed[get_global_id(0)] : 0;
    for (ulong p = lane; p < s.k; p += 64) sum += a[p] * b[p * s.b.row];
    sums[lane] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (paused) paused[get_global_id(0)] = sum;
    if (paused || lane != 0) return;
    for (uint other = 1; other < 64; other++) sum += sums[other];
    put(c + batch * s.c.batch + row * s.c.row, alpha * sum, beta);
}
