// For CPUs. One work-item computes BAND rows of 64 columns. It copies a panel of b into a buffer that
// stays in cache, and passes over it with ROWS rows of a at a time, keeping their sums in registers.

#define BAND 516
#define ROWS 6
#define DEPTH 128

// As many vectors in a row as leave a few registers free: AVX-512 has 32, and AVX2 has 16.
#ifdef __AVX512F__
#define VECTORS 4
#ifdef DOUBLE
#define LANES 8
#else
#define LANES 16
#endif
#else
#define VECTORS 2
#ifdef DOUBLE
#define LANES 4
#else
#define LANES 8
#endif
#endif
#define WIDTH (VECTORS * LANES)

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
typedef JOIN(T, LANES) Vector;
// Unlike vloadn, this is sure to be one instruction.
typedef struct __attribute__((packed)) { Vector value; } Unaligned;
#define AT(pointer) ((global Unaligned *)(pointer))->value

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll") for

// Exchanges the rows and columns of a square.
INLINE void transpose(Vector square[LANES]) {
    UNROLLED (int round = 1; round < LANES; round *= 2) {
        Vector next[LANES];
        UNROLLED (int i = 0; i < LANES / 2; i++) {
            next[i] = (Vector)(square[2 * i].even, square[2 * i + 1].even);
            next[i + LANES / 2] = (Vector)(square[2 * i].odd, square[2 * i + 1].odd);
        }
        UNROLLED (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

// Copies `depth` rows of `width` columns, with zeros up to the next whole vector.
INLINE void pack(Vector panel[DEPTH][VECTORS], global const T *b, Strides in_b, int depth, int width) {
    int whole = width / LANES, packed = 0;
    if (in_b.column == 1) {
        for (; packed < depth; packed++) {
            UNROLLED (int v = 0; v < VECTORS; v++) {
                if (v < whole) panel[packed][v] = AT(b + packed * in_b.row + v * LANES);
            }
        }
    } else {
        packed = depth / LANES * LANES;
        for (int v = 0; v < whole; v++) {
            for (int p = 0; p < packed; p += LANES) {
                Vector square[LANES];
                UNROLLED (int i = 0; i < LANES; i++) square[i] = AT(b + (v * LANES + i) * in_b.column + p);
                transpose(square);
                UNROLLED (int i = 0; i < LANES; i++) panel[p + i][v] = square[i];
            }
        }
    }
    for (int p = whole * LANES < width ? 0 : packed; p < depth; p++) {
        if (whole * LANES < width) panel[p][whole] = 0;
        for (int j = p < packed ? whole * LANES : 0; j < width; j++) ((T *)panel[p])[j] = b[p * in_b.row + j * in_b.column];
    }
}

// `height` and `vectors` are constants, so that the sums stay in registers. Rows beyond the matrix
// repeat its last, and are not stored.
INLINE void tile(int height, int vectors, Vector panel[DEPTH][VECTORS], global const T *a, Strides in_a,
                 global T *c, ulong c_row, int rows, int depth, int width, T alpha, T beta) {
    Vector sums[ROWS][VECTORS];
    ulong starts[ROWS];
    UNROLLED (int i = 0; i < height; i++) {
        starts[i] = (i < rows ? i : rows - 1) * in_a.row;
        UNROLLED (int v = 0; v < vectors; v++) sums[i][v] = 0;
    }
    for (int p = 0; p < depth; p++, a += in_a.column) {
        UNROLLED (int i = 0; i < height; i++) {
            UNROLLED (int v = 0; v < vectors; v++) sums[i][v] += a[starts[i]] * panel[p][v];
        }
    }
    UNROLLED (int i = 0; i < height; i++) {
        UNROLLED (int v = 0; v < vectors; v++) {
            global T *out = c + i * c_row + v * LANES;
            Vector product = alpha * sums[i][v];
            if (i < rows && (v + 1) * LANES <= width) {
                AT(out) = beta == 0 ? product : product + beta * AT(out);
            } else if (i < rows && v == vectors - 1) {
                Vector spilled = product;
                T *lanes = (T *)&spilled;
                for (int j = 0; j < width - v * LANES; j++) out[j] = beta == 0 ? lanes[j] : lanes[j] + beta * out[j];
            }
        }
    }
}

kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void gemm_registers(Shape s, T alpha, global const T *a, global const T *b, T beta, global T *c) {
    Vector panel[DEPTH][VECTORS];
    ulong batch = get_global_id(2), top = get_global_id(1) * BAND, left = get_global_id(0) * 64;
    int height = min(s.m - top, (ulong)BAND);
    a += batch * s.a.batch + top * s.a.row;
    b += batch * s.b.batch;
    c += batch * s.c.batch + top * s.c.row;
    for (ulong first = left; first < min(s.n, left + 64); first += WIDTH) {
        int width = min(s.n - first, (ulong)WIDTH), vectors = (width + LANES - 1) / LANES;
        for (ulong done = 0; done < s.k; done += DEPTH) {
            int depth = min(s.k - done, (ulong)DEPTH);
            pack(panel, b + done * s.b.row + first * s.b.column, s.b, depth, width);
            for (int row = 0; row < height; row += ROWS) {
#define TILE(rows, count)                                                                              \
    tile(rows, count, panel, a + row * s.a.row + done * s.a.column, s.a, c + row * s.c.row + first, s.c.row, \
         height - row, depth, width, alpha, done == 0 ? beta : 1)
                if (vectors == VECTORS && height - row <= 2) TILE(2, VECTORS);
                else if (vectors == VECTORS) TILE(ROWS, VECTORS);
#if VECTORS == 4
                else if (vectors == 3) TILE(ROWS, 3);
                else if (vectors == 2) TILE(ROWS, 2);
#endif
                else TILE(ROWS, 1);
            }
        }
    }
}
