// Shared code of the layers' kernels, which run on every device: on_device.cl or on_host.c comes first, and the other
// files follow. mod.rs states the memory that each kernel reads and writes.
//
// EACH runs over `count` elements in a loop that can vectorise, and EACH_SAMPLE over items that take more work.
// EACH_ROW runs over `count` rows, each shared by LANES workers: one on a CPU, whose loops then vectorise, and several
// on a GPU, whose accesses then coalesce. ALONG gives a worker its columns, which are the same in any range.
// The iterations of ALONG must not depend on each other.
#define ALONG(x, start, end) APART for (int x = (start) + ((LANE - (start)) & (LANES - 1)); x < (end); x += LANES)

typedef global const float *In;
typedef global float *Out;

KERNEL(copy_rows)(int count, int len, In from, int from_step, Out to, int to_step) {
    EACH_ROW(row) ALONG(x, 0, len) to[row * to_step + x] = from[row * from_step + x];
}

KERNEL(spread)(int count, int len, int period, In values, Out y) {
    EACH_ROW(row) {
        float value = values[row % period];
        ALONG(x, 0, len) y[row * len + x] = value;
    }
}

KERNEL(add_columns)(int count, int rows, int len, In x, Out sums) {
    EACH_ROW(band) {
        int start = band * 64, end = start + min(len - start, 64);
        for (int row = 0; row < rows; row++) ALONG(i, start, end) sums[i] += x[row * len + i];
    }
}
