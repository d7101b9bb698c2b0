// Kernels that treat each channel in a way of its own: sums, scales and normalisation.

// A blob of `outer` samples, whose channels have `inner` elements each. Sums go by slabs of `slab` samples.
typedef struct {
    int outer, channels, inner, slab;
} Channels;

// Sums

#define PARTS (16 / LANES)
#define ADD_TERM(j, x)                                     \
    {                                                      \
        float u = us[x] - centre, v = vs[x] - centre;      \
        sums[j] += u;                                      \
        products[j] += u * (v > ceiling ? ceiling : v);    \
    }

// A row is one channel of one slab. Each worker leaves its sums of a, and of a * min(b, ceiling), in `partials`.
// Sixteen sums grow side by side, since a compiler may not reorder one.
KERNEL(sum_slabs)(int count, Channels s, int is_centred, In centres, float ceiling, In a, In b, Out partials) {
    EACH_ROW(row) {
        int channel = row % s.channels, first = row / s.channels * s.slab, whole = s.inner / 16 * 16;
        float centre = is_centred ? centres[channel] : 0, sums[PARTS], products[PARTS], sum = 0, product = 0;
        for (int j = 0; j < PARTS; j++) sums[j] = products[j] = 0;
        for (int n = first; n < min(first + s.slab, s.outer); n++) {
            In us = a + (n * s.channels + channel) * s.inner, vs = b + (n * s.channels + channel) * s.inner;
            for (int x = LANE; x < whole; x += 16) APART for (int j = 0; j < PARTS; j++) ADD_TERM(j, x + j)
            ALONG(x, whole, s.inner) ADD_TERM((x - whole) / LANES, x)
        }
        for (int j = 0; j < PARTS; j++) sum += sums[j], product += products[j];
        partials[2 * (row * LANES + LANE)] = sum;
        partials[2 * (row * LANES + LANE) + 1] = product;
    }
}

// On a GPU, each lane adds its sums of all slabs to those of the first, which leaves `total` little to do.
KERNEL(fold_slabs)(int count, Channels s, Out partials) {
    EACH(i) {
        float sum = 0;
        for (int slab = 0; slab <= (s.outer - 1) / s.slab; slab++) sum += partials[slab * count + i];
        partials[i] = sum;
    }
}

// `which` is 0 for the plain sum, and 1 for that of the products.
static inline float total(Channels s, In partials, int channel, int which) {
    float sum = 0;
    for (int slab = 0; slab <= (LANES == 1 ? (s.outer - 1) / s.slab : 0); slab++) {
        for (int lane = 0; lane < LANES; lane++) sum += partials[2 * ((slab * s.channels + channel) * LANES + lane) + which];
    }
    return sum;
}

KERNEL(take_totals)(int count, Channels s, int which, float divisor, int adds, In partials, Out sums) {
    EACH_SAMPLE(channel) sums[channel] = total(s, partials, channel, which) / divisor + (adds ? sums[channel] : 0);
}

// Scaling. A row is one channel of one sample.

KERNEL(scale_rows)(int count, Channels s, int has_factors, In factors, int has_shifts, In shifts, In x, Out y) {
    EACH_ROW(row) {
        float factor = has_factors ? factors[row % s.channels] : 1, shift = has_shifts ? shifts[row % s.channels] : 0;
        ALONG(i, row * s.inner, (row + 1) * s.inner) y[i] = x[i] * factor + shift;
    }
}

KERNEL(leak_rows)(int count, Channels s, In slopes, In signs, In x, Out y) {
    EACH_ROW(row) {
        float slope = slopes[row % s.channels];
        ALONG(i, row * s.inner, (row + 1) * s.inner) y[i] = x[i] * (signs[i] > 0 ? 1 : slope);
    }
}

// Batch normalisation. `means` and `variances` are running sums, and `weight` is their divisor.

// `shifts` come as the batch's means, about which the partial sums were taken.
KERNEL(note_batch)(int count, Channels s, float eps, float memory, In partials, Out means, Out variances, Out weight,
                   Out factors, Out shifts) {
    EACH_SAMPLE(channel) {
        float len = (float)s.outer * s.inner, rest = total(s, partials, channel, 0) / len, mean = shifts[channel] + rest;
        float variance = total(s, partials, channel, 1) / len - rest * rest;
        variance = variance < 0 ? 0 : variance;
        means[channel] = mean + memory * means[channel];
        variances[channel] = (len > 1 ? len / (len - 1) : 1) * variance + memory * variances[channel];
        if (channel == 0) weight[0] = 1 + memory * weight[0];
        factors[channel] = 1 / sqrt(variance + eps);
        shifts[channel] = -mean * factors[channel];
    }
}

KERNEL(recall_batches)(int count, float eps, In means, In variances, In weight, Out factors, Out shifts) {
    EACH_SAMPLE(channel) {
        float scale = weight[0] == 0 ? 0 : 1 / weight[0];
        factors[channel] = 1 / sqrt(variances[channel] * scale + eps);
        shifts[channel] = -(means[channel] * scale) * factors[channel];
    }
}

// `drifts` and `spreads` are the means of dy, and of dy * y.
KERNEL(normalise_batch_back)(int count, Channels s, In drifts, In spreads, In factors, In y, In dy, Out dx) {
    EACH_ROW(row) {
        int channel = row % s.channels;
        float drift = drifts[channel], spread = spreads[channel], factor = factors[channel];
        ALONG(i, row * s.inner, (row + 1) * s.inner) dx[i] = (dy[i] - drift - spread * y[i]) * factor;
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
#define NORMALISE(name, power)                                                                          \
    KERNEL(name)(int count, float k, float alpha, float beta, In x, Out factors, Out slopes, Out y) {   \
        EACH(i) {                                                                                       \
            float scale = k + alpha * factors[i], factor = power, value = x[i] * factor;                \
            factors[i] = factor;                                                                        \
            y[i] = value;                                                                               \
            slopes[i] = -alpha * beta * value / scale;                                                  \
        }                                                                                               \
    }

NORMALISE(normalise, pow(scale, -beta))
// Nearly every net has a beta of 0.75, and roots are much quicker than powers.
NORMALISE(normalise_by_roots, 1 / (sqrt(scale) * sqrt(sqrt(scale))))

// `dx` comes as the neighbours' sums of dy * slopes.
KERNEL(normalise_back)(int count, In x, In factors, In dy, Out dx) {
    EACH(i) dx[i] = dy[i] * factors[i] + 2 * x[i] * dx[i];
}
