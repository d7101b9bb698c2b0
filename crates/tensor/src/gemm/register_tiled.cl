// For CPUs. One work-item computes BAND rows of 64 columns. It copies panels of b into a buffer that
// stays in cache, and passes over them with ROWS rows of a at a time, keeping their sums in registers.

#define BAND 516
#define ROWS 6

// As many vectors in a row as leave a few registers free: AVX-512 has 32, and AVX2 has 16.
#ifdef __AVX512F__
#define VECTORS 4
#define DEPTH 128
#else
#define VECTORS 2
#define DEPTH 256
#endif
#define WIDTH (VECTORS * LANES)

// Done log2(LANES) times, this exchanges the rows and columns of a square.
INLINE void deal(Vector square[LANES]) {
    Vector next[LANES];
    EACH_LANE(i, LANES / 2, next[i] = ((Vector)(square[2 * i].even, square[2 * i + 1].even)))
    EACH_LANE(i, LANES / 2, next[i + LANES / 2] = ((Vector)(square[2 * i].odd, square[2 * i + 1].odd)))
    EACH_LANE(i, LANES, square[i] = next[i])
}

// Copies `depth` rows of `width` columns, with zeros up to the next whole vector.
INLINE void pack(Vector panel[DEPTH][VECTORS], global const T *b, Strides in_b, int depth, int width) {
    int whole = width / LANES, packed = 0;
    if (in_b.column == 1) {
        for (; packed < depth; packed++) {
            EACH_VECTOR(v, VECTORS, if (v < whole) panel[packed][v] = AT(b + packed * in_b.row + v * LANES))
        }
    } else {
        packed = depth / LANES * LANES;
        for (int v = 0; v < whole; v++) {
            for (int p = 0; p < packed; p += LANES) {
                Vector square[LANES];
                EACH_LANE(i, LANES, square[i] = AT(b + (v * LANES + i) * in_b.column + p))
                EACH_VECTOR(round, 4, if (1 << round < LANES) deal(square))
                EACH_LANE(i, LANES, panel[p + i][v] = square[i])
            }
        }
    }
    for (int p = whole * LANES < width ? 0 : packed; p < depth; p++) {
        if (whole * LANES < width) panel[p][whole] = 0;
        for (int j = p < packed ? whole * LANES : 0; j < width; j++) ((T *)panel[p])[j] = b[p * in_b.row + j * in_b.column];
    }
}

// Writes the first `lanes` lanes, which may be more than there are.
INLINE void store(global T *out, Vector product, int lanes, T beta) {
    if (lanes >= LANES) {
        AT(out) = beta == 0 ? product : product + beta * AT(out);
        return;
    }
    Vector spilled = product;
    for (int j = 0; j < lanes; j++) out[j] = beta == 0 ? ((T *)&spilled)[j] : ((T *)&spilled)[j] + beta * out[j];
}

// `height` and `vectors` are constants, so that the sums stay in registers. Rows beyond the matrix
// repeat its last, and are not stored.
INLINE void tile(int height, int vectors, Vector panel[DEPTH][VECTORS], global const T *a, Strides in_a,
                 global T *c, ulong c_row, int rows, int depth, int width, T alpha, T beta) {
    Vector sums[ROWS][VECTORS];
    ulong starts[ROWS];
    EACH_ROW(i, height, starts[i] = (i < rows ? i : rows - 1) * in_a.row; EACH_VECTOR(v, VECTORS, sums[i][v] = 0))
    for (int p = 0; p < depth; p++, a += in_a.column) {
        EACH_ROW(i, height, EACH_VECTOR(v, VECTORS, if (v < vectors) sums[i][v] += a[starts[i]] * panel[p][v]))
    }
#define STORE if (v < vectors) store(c + i * c_row + v * LANES, alpha * sums[i][v], v < vectors - 1 ? LANES : width - v * LANES, beta)
    EACH_ROW(i, height, if (i < rows) { EACH_VECTOR(v, VECTORS, STORE) })
}

kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void gemm_registers(Shape s, T alpha, global const T *a, global const T *b, T beta, global T *c) {
    Vector panels[64 / WIDTH][DEPTH][VECTORS];
    ulong batch = get_global_id(2), top = get_global_id(1) * BAND, left = get_global_id(0) * 64;
    int height = min(s.m - top, (ulong)BAND);
    a += batch * s.a.batch + top * s.a.row;
    b += batch * s.b.batch + left * s.b.column;
    c += batch * s.c.batch + top * s.c.row + left;
    int columns = min(s.n - left, (ulong)64);
    for (ulong done = 0; done < s.k; done += DEPTH) {
        int depth = min(s.k - done, (ulong)DEPTH);
        for (int first = 0; first < columns; first += WIDTH) {
            pack(panels[first / WIDTH], b + done * s.b.row + first * s.b.column, s.b, depth, min(columns - first, WIDTH));
        }
        for (int row = 0; row < height; row += ROWS) {
            for (int first = 0; first < columns; first += WIDTH) {
                int width = min(columns - first, WIDTH), vectors = (width + LANES - 1) / LANES;
#define TILE(rows, count)                                                                                              \
    tile(rows, count, panels[first / WIDTH], a + row * s.a.row + done * s.a.column, s.a, c + row * s.c.row + first, s.c.row, \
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
