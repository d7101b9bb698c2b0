// A group of SIDE by SIDE work-items computes four times as many rows and columns, from slabs of a and b that are SIDE deep.
#ifndef SIDE
#define SIDE 16
#endif
#define EACH 4
#define TILE (SIDE * EACH)

// Stages slab[p][i] = from[p * deep + i * across], or 0 beyond the matrix. Neighbouring work-items
// read neighbouring elements, and the spare column keeps their stores in different banks.
void stage(local T (*slab)[TILE + 1], global const T *from, ulong deep, ulong across, ulong depth, ulong width) {
    uint x = get_local_id(0), y = get_local_id(1);
    for (uint part = 0; part < EACH; part++) {
        uint p = deep == 1 ? x : y, i = part * SIDE + (deep == 1 ? y : x);
        slab[p][i] = p < depth && i < width ? from[p * deep + i * across] : 0;
    }
}

kernel __attribute__((reqd_work_group_size(SIDE, SIDE, 1)))
void gemm_local(Shape s, T alpha, global const T *a, global const T *b, T beta, global T *c,
                global const T *resumed, global T *paused) {
    local T left[SIDE][TILE + 1], right[SIDE][TILE + 1];
    uint x = get_local_id(0), y = get_local_id(1);
    ulong batch = get_group_id(2), top = get_group_id(1) * TILE, first = get_group_id(0) * TILE;
    a += batch * s.a.batch + top * s.a.row;
    b += batch * s.b.batch + first * s.b.column;
    T sums[EACH][EACH];
#pragma unroll
    for (uint i = 0; i < EACH; i++) {
#pragma unroll
        for (uint j = 0; j < EACH; j++) {
            ulong row = top + i * SIDE + y, column = first + j * SIDE + x;
            sums[i][j] = resumed && row < s.m && column < s.n ? resumed[(batch * s.m + row) * s.n + column] : 0;
        }
    }
    for (ulong done = 0; done < s.k; done += SIDE) {
        stage(left, a + done * s.a.column, s.a.column, s.a.row, s.k - done, s.m - top);
        stage(right, b + done * s.b.row, s.b.row, s.b.column, s.k - done, s.n - first);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (uint p = 0; p < SIDE; p++) {
#pragma unroll
            for (uint i = 0; i < EACH; i++) {
#pragma unroll
                for (uint j = 0; j < EACH; j++) sums[i][j] += left[p][i * SIDE + y] * right[p][j * SIDE + x];
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
#pragma unroll
    for (uint i = 0; i < EACH; i++) {
#pragma unroll
        for (uint j = 0; j < EACH; j++) {
            ulong row = top + i * SIDE + y, column = first + j * SIDE + x;
            if (row >= s.m || column >= s.n) continue;
            if (paused) paused[(batch * s.m + row) * s.n + column] = sums[i][j];
            else put(c + batch * s.c.batch + row * s.c.row + column, alpha * sums[i][j], beta);
        }
    }
}
