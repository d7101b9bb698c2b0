// The layers' kernels, for every device: on_device.cl or on_host.c comes first. mod.rs states what each
// reads and writes.
//
// EACH runs over `count` items. EACH_ROW runs over `count` rows, each shared by LANES workers: one on a
// CPU, whose loops then vectorise, and several on a GPU, whose accesses then coalesce. ALONG gives a
// worker its columns, which are the same in any range.
#define ALONG(x, start, end) for (int x = (start) + ((LANE - (start)) & (LANES - 1)); x < (end); x += LANES)

typedef global const float *In;
typedef global float *Out;

// How a window slides along one axis.
typedef struct {
    int in, out, size, pad, stride, dilation;
} Slide;

typedef struct {
    Slide y, x;
} Window;

// Moving and adding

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

KERNEL(add_rows)(int count, int len, In x, Out sums) {
    EACH(row) {
        float sum = 0;
        for (int i = 0; i < len; i++) sum += x[row * len + i];
        sums[row] += sum;
    }
}

// Elementwise

KERNEL(gate)(int count, float slope, In signs, In x, Out y) {
    EACH(i) y[i] = x[i] * (signs[i] > 0 ? 1 : slope);
}

KERNEL(drop_out)(int count, ulong first, uint threshold, float scale, In x, Out y) {
    EACH(i) {
        // SplitMix64, which needs no state but the element's number.
        ulong bits = (first + i) * 0x9E3779B97F4A7C15;
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
        y[i] = x[i] * ((uint)(bits >> 32) >= threshold ? scale : 0);
    }
}

KERNEL(multiply)(int count, In x, Out y) {
    EACH(i) y[i] *= x[i];
}

// As in Caffe, the second input wins a tie with the first, and a later one wins none.
KERNEL(keep_larger)(int count, int input, In x, Out y, global int *winners) {
    EACH(i) {
        if (input == 0 || x[i] > y[i] || (input == 1 && x[i] == y[i])) {
            y[i] = x[i];
            winners[i] = input;
        }
    }
}

KERNEL(pass_to_winner)(int count, int input, global const int *winners, In dy, Out dx) {
    EACH(i) dx[i] = winners[i] == input ? dy[i] : 0;
}

KERNEL(descend)(int count, float scale, float l1, float l2, float rate, float momentum, In gradient, Out velocity,
                Out weights) {
    EACH(i) {
        float weight = weights[i], sign = weight > 0 ? 1.0f : weight < 0 ? -1.0f : 0.0f;
        float step = rate * (scale * gradient[i] + l1 * sign + l2 * weight) + momentum * velocity[i];
        // A velocity that dies away would reach the subnormals, which CPUs are very slow with.
        velocity[i] = step > -1e-30f && step < 1e-30f ? 0 : step;
        weights[i] = weight - step;
    }
}

// Convolution. A row of `columns` holds what one tap of the window sees of one plane.

// Lines are short, so a compiler's own vector loops would hardly start.
typedef struct {
    float values[4];
} Four;

KERNEL(unfold_columns)(int count, Window w, In images, Out columns) {
    EACH_ROW(row) {
        int tap_x = row % w.x.size, tap_y = row / w.x.size % w.y.size, plane = row / w.x.size / w.y.size;
        int left = tap_x * w.x.dilation - w.x.pad, y = tap_y * w.y.dilation - w.y.pad;
        // The outputs from `start` to `end` see the image, and those before `rest` go in fours.
        int end = min(max(w.x.in - left + w.x.stride - 1, 0) / w.x.stride, w.x.out);
        int start = min(max(w.x.stride - 1 - left, 0) / w.x.stride, end);
        int fours = LANES == 1 && w.x.stride == 1 ? (end - start) / 4 : 0, rest = start + 4 * fours;
        In image = images + plane * w.y.in * w.x.in;
        Out line = columns + row * w.y.out * w.x.out;
        if (end - start < w.x.out || w.y.pad > 0) {
            for (int out_y = 0; out_y < w.y.out; out_y++) ALONG(x, 0, w.x.out) line[out_y * w.x.out + x] = 0;
        }
        for (int out_y = 0; out_y < w.y.out; out_y++, y += w.y.stride, line += w.x.out) {
            if (y < 0 || y >= w.y.in) continue;
            In pixels = image + y * w.x.in;
            for (int x = start; x < rest; x += 4) *(global Four *)(line + x) = *(global const Four *)(pixels + (x + left));
            ALONG(x, rest, end) line[x] = pixels[x * w.x.stride + left];
        }
    }
}

KERNEL(fold_columns)(int count, Window w, In columns, Out images) {
    EACH_ROW(row) {
        int y = row % w.y.in, plane = row / w.y.in;
        Out pixels = images + row * w.x.in;
        ALONG(x, 0, w.x.in) pixels[x] = 0;
        for (int tap_y = 0; tap_y < w.y.size; tap_y++) {
            int reach = y + w.y.pad - tap_y * w.y.dilation, out_y = reach / w.y.stride;
            if (reach < 0 || reach % w.y.stride != 0 || out_y >= w.y.out) continue;
            for (int tap_x = 0; tap_x < w.x.size; tap_x++) {
                In line = columns + (((plane * w.y.size + tap_y) * w.x.size + tap_x) * w.y.out + out_y) * w.x.out;
                int left = tap_x * w.x.dilation - w.x.pad;
                int start = max(left, 0), end = max(min(left + (w.x.out - 1) * w.x.stride + 1, w.x.in), 0);
                if (w.x.stride == 1) {
                    ALONG(x, start, end) pixels[x] += line[x - left];
                } else {
                    ALONG(x, start, end) if ((x - left) % w.x.stride == 0) pixels[x] += line[(x - left) / w.x.stride];
                }
            }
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
        ALONG(out_x, 0, w.x.out) {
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

KERNEL(unpool_largest)(int count, int in_len, int out_len, global const int *winners, In dy, Out dx) {
    EACH_ROW(plane) {
        ALONG(i, 0, in_len) dx[plane * in_len + i] = 0;
        for (int i = plane * out_len; i < (plane + 1) * out_len; i++) {
            uint winner = winners[i];
            if (winner < (uint)in_len && winner % LANES == (uint)LANE) dx[plane * in_len + winner] += dy[i];
        }
    }
}

KERNEL(pool_mean)(int count, Window w, In x, Out y) {
    EACH_ROW(row) {
        In plane = x + row / w.y.out * w.y.in * w.x.in;
        COVERED(w.y, row % w.y.out, top, bottom, height);
        ALONG(out_x, 0, w.x.out) {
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

// Local response normalisation

// sums = the sums of a * b over the neighbours within `across` channels and `within` pixels.
KERNEL(sum_neighbours)(int count, int channels, int height, int width, int across, int within, In a, In b, Out sums) {
    EACH_ROW(row) {
        int y = row % height, channel = row / height % channels, reach = min(within, width - 1);
        Out line = sums + row * width;
        ALONG(x, 0, width) line[x] = 0;
        for (int dc = -min(across, channel); dc <= min(across, channels - 1 - channel); dc++) {
            for (int dy = -min(within, y); dy <= min(within, height - 1 - y); dy++) {
                for (int dx = -reach; dx <= reach; dx++) {
                    int start = (row + dc * height + dy) * width + dx;
                    ALONG(x, max(-dx, 0), width - max(dx, 0)) line[x] += a[start + x] * b[start + x];
                }
            }
        }
    }
}

// `factors` come as sums of squares. `slopes` are the derivatives of y by those sums.
KERNEL(normalise)(int count, float k, float alpha, float beta, In x, Out factors, Out slopes, Out y) {
    EACH(i) {
        float scale = k + alpha * factors[i];
        factors[i] = pow(scale, -beta);
        y[i] = x[i] * factors[i];
        slopes[i] = -alpha * beta * y[i] / scale;
    }
}

// `dx` comes as the neighbours' sums of dy * slopes.
KERNEL(normalise_back)(int count, In x, In factors, In dy, Out dx) {
    EACH(i) dx[i] = dy[i] * factors[i] + 2 * x[i] * dx[i];
}

// Classes. An item is a sample, whose scores are `inner` apart. A label that is no class is ignored.

#define EACH_CLASS(at, sample)                                                                     \
    for (uint at = (sample) / inner * classes * inner + (sample) % inner, left_ = classes; left_; left_--, at += inner)
#define LABELLED(sample) ((sample) / inner * classes * inner + (sample) % inner + (uint)labels[sample] * inner)
#define COUNTS(sample) (labels[sample] >= 0 && labels[sample] < classes && labels[sample] != ignored)

KERNEL(softmax)(int count, int classes, int inner, In x, Out y) {
    EACH(i) {
        float largest = -FLT_MAX, sum = 0;
        EACH_CLASS(at, i) largest = x[at] > largest ? x[at] : largest;
        EACH_CLASS(at, i) sum += y[at] = exp(x[at] - largest);
        EACH_CLASS(at, i) y[at] /= sum;
    }
}

KERNEL(softmax_back)(int count, int classes, int inner, In y, In dy, Out dx) {
    EACH(i) {
        float sum = 0;
        EACH_CLASS(at, i) sum += dy[at] * y[at];
        EACH_CLASS(at, i) dx[at] = (dy[at] - sum) * y[at];
    }
}

KERNEL(log_loss)(int count, int classes, int inner, float ignored, In labels, In chances, Out losses) {
    EACH(i) {
        float chance = COUNTS(i) ? chances[LABELLED(i)] : 1;
        losses[i] = -log(chance < FLT_MIN ? FLT_MIN : chance);
    }
}

KERNEL(log_loss_back)(int count, int classes, int inner, float ignored, float divisor, In labels, In chances, In dy,
                      Out dx) {
    EACH(i) {
        float scale = dy[0] / divisor;
        EACH_CLASS(at, i) dx[at] = COUNTS(i) ? (chances[at] - (at == LABELLED(i))) * scale : 0;
    }
}

// As in Caffe 1.0, the higher class wins a tie.
KERNEL(find_hits)(int count, int classes, int inner, float ignored, int top_k, In labels, In scores, Out hits) {
    EACH(i) {
        int better = top_k;
        if (COUNTS(i) && scores[LABELLED(i)] == scores[LABELLED(i)]) {
            uint own = LABELLED(i);
            better = 0;
            EACH_CLASS(at, i) better += scores[at] > scores[own] || (scores[at] == scores[own] && at > own);
        }
        hits[i] = better < top_k;
    }
}
