// Kernels that slide a window over planes: convolution and pooling.

// How a window slides along one axis.
typedef struct {
    int in, out, size, pad, stride, dilation;
} Slide;

typedef struct {
    Slide y, x;
} Window;

// Rounded up. A division would cost a CPU as much as a short line does.
static inline int strides_in(int len, int stride) {
    int padded = max(len + stride - 1, 0);
    return stride <= 2 ? padded >> (stride - 1) : padded / stride;
}

// Along one axis, output x sees pixel x * stride + `offset`, which is among the first `len` from `start` up to `end`.
#define SEEING(slide, len, offset, start, end)                                                  \
    int end = min(strides_in((len) - (offset), slide.stride), slide.out);                       \
    int start = min(strides_in(-(offset), slide.stride), end)
#define OFFSET(slide, tap) ((tap) * slide.dilation - slide.pad)

// Repeats a loop for the usual strides, which vectorise only as constants.
#define STRIDED(stride, loop)                                  \
    if (w.x.stride == 1) { const int stride = 1; loop; }       \
    else if (w.x.stride == 2) { const int stride = 2; loop; }  \
    else { const int stride = w.x.stride; loop; }

// As ALONG over outputs, for a loop that adds to the pixels that they see. A pixel then has the same worker for every tap.
#if LANES == 1
#define ONTO(x, start, end, stride, left) ALONG(x, start, end)
#else
#define ONTO(x, start, end, stride, left)                                  \
    ALONG(at_, (start) * stride + left, ((end) - 1) * stride + left + 1)   \
    for (int x = (at_ - left) / stride, turn_ = (at_ - left) % stride == 0; turn_; turn_ = 0)
#endif

// Where a kernel adds to pixels, a row is a whole plane on a CPU, and one line on a GPU. This clears them.
#define CLEARED_STRIP(row, plane, y, lines, images, strip)                                       \
    int lines = LANES == 1 ? w.y.in : 1, plane = row / (w.y.in / lines), y = row % (w.y.in / lines); \
    Out strip = images + row * lines * w.x.in;                                                   \
    ALONG(x, 0, lines * w.x.in) strip[x] = 0

// With steps of 1 and lines that keep their length, a tap reads one run of the plane, with a gap between its lines.
// That spares a CPU the short loops.
#define IS_RUN (LANES == 1 && w.x.stride == 1 && w.y.stride == 1 && w.x.in == w.x.out)
#define CLEAR_GAPS(line, first, last, start, end)                               \
    for (int x = end; x < w.x.out + start; x++)                                 \
        for (int out_y = first; out_y < last - 1; out_y++) line[out_y * w.x.out + x] = 0

// Convolution. A row of `columns` holds the values that one tap of the window reads from one plane.

// Lines are short, so a compiler's own vector loops would hardly start.
typedef struct {
    float values[4];
} Four;

KERNEL(unfold_columns)(int count, Window w, In images, Out columns) {
    EACH_ROW(row) {
        int left = OFFSET(w.x, row % w.x.size), top = OFFSET(w.y, row / w.x.size % w.y.size);
        SEEING(w.x, w.x.in, left, start, end);
        SEEING(w.y, w.y.in, top, first, last);
        In image = images + row / (w.x.size * w.y.size) * w.y.in * w.x.in;
        Out line = columns + row * w.y.out * w.x.out;
        if (IS_RUN && first < last && start < end) {
            int from = first * w.x.out + start, to = (last - 1) * w.x.out + end, shift = top * w.x.in + left;
            ALONG(i, 0, from) line[i] = 0;
            ALONG(i, from, to) line[i] = image[i + shift];
            ALONG(i, to, w.y.out * w.x.out) line[i] = 0;
            CLEAR_GAPS(line, first, last, start, end);
            continue;
        }
        if (end - start < w.x.out || last - first < w.y.out) {
            for (int out_y = 0; out_y < w.y.out; out_y++) ALONG(x, 0, w.x.out) line[out_y * w.x.out + x] = 0;
        }
        int rest = LANES == 1 && w.x.stride == 1 ? start + (end - start) / 4 * 4 : start;
        for (int out_y = first; out_y < last; out_y++) {
            In pixels = image + (out_y * w.y.stride + top) * w.x.in;
            Out seen = line + out_y * w.x.out;
            for (int x = start; x < rest; x += 4) *(global Four *)(seen + x) = *(global const Four *)(pixels + (x + left));
            STRIDED(stride, ALONG(x, rest, end) seen[x] = pixels[x * stride + left])
        }
    }
}

// The same for a GPU, with a work-item for each element of the columns.
KERNEL(unfold_elements)(int count, Window w, In images, Out columns) {
    EACH(i) {
        int line = i / w.x.out, row = line / w.y.out;
        int x = i % w.x.out * w.x.stride + OFFSET(w.x, row % w.x.size);
        int y = line % w.y.out * w.y.stride + OFFSET(w.y, row / w.x.size % w.y.size);
        int is_inside = 0 <= x && x < w.x.in && 0 <= y && y < w.y.in;
        columns[i] = is_inside ? images[(row / (w.x.size * w.y.size) * w.y.in + y) * w.x.in + x] : 0;
    }
}

// This kernel clobbers `columns`.
KERNEL(fold_columns)(int count, int planes, Window w, Out columns, Out images) {
    EACH_ROW(row) {
        CLEARED_STRIP(row, plane, y, lines, images, strip);
        for (int tap_y = 0; tap_y < w.y.size; tap_y++) {
            int top = OFFSET(w.y, tap_y) - y;
            SEEING(w.y, lines, top, first, last);
            for (int tap_x = 0; tap_x < w.x.size; tap_x++) {
                int left = OFFSET(w.x, tap_x);
                SEEING(w.x, w.x.in, left, start, end);
                Out line = columns + ((plane * w.y.size + tap_y) * w.x.size + tap_x) * w.y.out * w.x.out;
                if (IS_RUN && first < last && start < end) {
                    CLEAR_GAPS(line, first, last, start, end);
                    ALONG(i, first * w.x.out + start, (last - 1) * w.x.out + end) strip[i + (top * w.x.in + left)] += line[i];
                    continue;
                }
                for (int out_y = first; out_y < last; out_y++) {
                    Out pixels = strip + (out_y * w.y.stride + top) * w.x.in;
                    STRIDED(stride, ONTO(x, start, end, stride, left) pixels[x * stride + left] += line[out_y * w.x.out + x])
                }
            }
        }
    }
}

// Depthwise convolution, in which each of `filters` sees one channel, and `each` of them share it. Products of matrices
// would have one row, so these go without columns.

KERNEL(convolve_planes)(int count, int filters, int each, Window w, int adds, In weights, In images, Out outputs) {
    EACH_ROW(plane) {
        In image = images + plane / each * w.y.in * w.x.in, taps = weights + plane % filters * w.y.size * w.x.size;
        Out output = outputs + plane * w.y.out * w.x.out;
        for (int out_y = 0; out_y < w.y.out && !adds; out_y++) ALONG(x, 0, w.x.out) output[out_y * w.x.out + x] = 0;
        for (int tap = 0; tap < w.y.size * w.x.size; tap++) {
            int left = OFFSET(w.x, tap % w.x.size), top = OFFSET(w.y, tap / w.x.size);
            SEEING(w.x, w.x.in, left, start, end);
            SEEING(w.y, w.y.in, top, first, last);
            float weight = taps[tap];
            for (int out_y = first; out_y < last; out_y++) {
                In pixels = image + (out_y * w.y.stride + top) * w.x.in;
                STRIDED(stride, ALONG(x, start, end) output[out_y * w.x.out + x] += weight * pixels[x * stride + left])
            }
        }
    }
}

KERNEL(deconvolve_planes)(int count, int planes, int filters, int each, Window w, In weights, In outputs, Out images) {
    EACH_ROW(row) {
        CLEARED_STRIP(row, plane, y, lines, images, strip);
        for (int source = plane * each; source < (plane + 1) * each; source++) {
            In output = outputs + source * w.y.out * w.x.out, taps = weights + source % filters * w.y.size * w.x.size;
            for (int tap = 0; tap < w.y.size * w.x.size; tap++) {
                int left = OFFSET(w.x, tap % w.x.size), top = OFFSET(w.y, tap / w.x.size) - y;
                SEEING(w.x, w.x.in, left, start, end);
                SEEING(w.y, lines, top, first, last);
                float weight = taps[tap];
                for (int out_y = first; out_y < last; out_y++) {
                    Out pixels = strip + (out_y * w.y.stride + top) * w.x.in;
                    STRIDED(stride, ONTO(x, start, end, stride, left) pixels[x * stride + left] += weight * output[out_y * w.x.out + x])
                }
            }
        }
    }
}

// A row is one tap of one plane of the outputs. Each row leaves a line of sums, which add up to its part of the tap's
// derivative.
KERNEL(correlate_planes)(int count, int each, Window w, In images, In outputs, Out lines) {
    EACH_ROW(row) {
        int left = OFFSET(w.x, row % w.x.size), top = OFFSET(w.y, row / w.x.size % w.y.size), plane = row / (w.x.size * w.y.size);
        SEEING(w.x, w.x.in, left, start, end);
        SEEING(w.y, w.y.in, top, first, last);
        In image = images + plane / each * w.y.in * w.x.in, output = outputs + plane * w.y.out * w.x.out;
        Out sums = lines + row * w.x.out;
        ALONG(x, 0, w.x.out) sums[x] = 0;
        for (int out_y = first; out_y < last; out_y++) {
            In pixels = image + (out_y * w.y.stride + top) * w.x.in;
            STRIDED(stride, ALONG(x, start, end) sums[x] += output[out_y * w.x.out + x] * pixels[x * stride + left])
        }
    }
}

// Pooling

// The pixels of a window along one axis, and how many it has with the padding.
#define COVERED(slide, position, start, end, padded)                                                   \
    int start = (position) * slide.stride - slide.pad, end = min(start + slide.size, slide.in + slide.pad); \
    int padded = max(end - start, 1);                                                                  \
    (void)padded;                                                                                      \
    start = max(start, 0);                                                                             \
    end = min(end, slide.in)

KERNEL(pool_largest)(int count, Window w, In x, Out y, global int *winners) {
    EACH_ROW(row) {
        In plane = x + row / w.y.out * w.y.in * w.x.in;
        COVERED(w.y, row % w.y.out, top, bottom, height);
        for (int out_x = LANE; out_x < w.x.out; out_x += LANES) {
            COVERED(w.x, out_x, left, right, width);
            float largest = -FLT_MAX;
            int winner = -1;
            for (int i = top; i < bottom; i++) {
                for (int j = left; j < right; j++) {
                    float value = plane[i * w.x.in + j];
                    // No branch, since no CPU could predict it.
                    winner += (i * w.x.in + j - winner) & -(value > largest);
                    largest = value > largest ? value : largest;
                }
            }
            y[row * w.x.out + out_x] = largest;
            winners[row * w.x.out + out_x] = winner;
        }
    }
}

// This is for a CPU, where a row has one worker.
KERNEL(unpool_largest)(int count, int in_len, int out_len, global const int *winners, In dy, Out dx) {
    EACH_ROW(plane) {
        ALONG(i, 0, in_len) dx[plane * in_len + i] = 0;
        for (int i = plane * out_len; i < (plane + 1) * out_len; i++) {
            uint winner = winners[i];
            if (winner < (uint)in_len) dx[plane * in_len + winner] += dy[i];
        }
    }
}

// Along one axis, the first and the last window that have a pixel.
#define COVERING(slide, pixel, first, last)                                                                 \
    int first = (pixel) + slide.pad < slide.size ? 0 : ((pixel) + slide.pad - slide.size) / slide.stride + 1; \
    int last = min(((pixel) + slide.pad) / slide.stride, slide.out - 1)

// The same for a GPU, where each pixel looks for the windows that it has won.
KERNEL(unpool_pixels)(int count, Window w, global const int *winners, In dy, Out dx) {
    EACH(i) {
        int pixel = i % (w.y.in * w.x.in), start = i / (w.y.in * w.x.in) * w.y.out * w.x.out;
        COVERING(w.y, pixel / w.x.in, top, bottom);
        COVERING(w.x, pixel % w.x.in, left, right);
        float sum = 0;
        for (int out_y = top; out_y <= bottom; out_y++) {
            for (int at = start + out_y * w.x.out + left; at <= start + out_y * w.x.out + right; at++) {
                if (winners[at] == pixel) sum += dy[at];
            }
        }
        dx[i] = sum;
    }
}

KERNEL(pool_mean)(int count, Window w, In x, Out y) {
    EACH_ROW(row) {
        In plane = x + row / w.y.out * w.y.in * w.x.in;
        COVERED(w.y, row % w.y.out, top, bottom, height);
        for (int out_x = LANE; out_x < w.x.out; out_x += LANES) {
            COVERED(w.x, out_x, left, right, width);
            float sum = 0;
            for (int i = top; i < bottom; i++) {
                for (int j = left; j < right; j++) sum += plane[i * w.x.in + j];
            }
            y[row * w.x.out + out_x] = sum / ((float)height * width);
        }
    }
}

KERNEL(unpool_mean)(int count, Window w, In dy, Out dx) {
    EACH_ROW(row) {
        int y = row % w.y.in + w.y.pad, plane = row / w.y.in;
        Out pixels = dx + row * w.x.in;
        ALONG(x, 0, w.x.in) pixels[x] = 0;
        int first = y < w.y.size ? 0 : (y - w.y.size) / w.y.stride + 1, last = min(y / w.y.stride, w.y.out - 1);
        for (int out_y = first; out_y <= last; out_y++) {
            COVERED(w.y, out_y, top, bottom, height);
            for (int out_x = 0; out_x < w.x.out; out_x++) {
                COVERED(w.x, out_x, left, right, width);
                float share = dy[(plane * w.y.out + out_y) * w.x.out + out_x] / ((float)height * width);
                ALONG(x, left, right) pixels[x] += share;
            }
        }
    }
}
