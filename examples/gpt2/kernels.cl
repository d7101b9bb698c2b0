// GPT-2's kernels beside BLAS. This one source runs on OpenCL and on CUDA, and no kernel knows of offsets.
// Each kernel that reduces has GROUP work-items for one row.

// Combines one value of each work-item, and gives all of them the result.
float reduce(local float *values, float own, bool is_maximum) {
    barrier(CLK_LOCAL_MEM_FENCE);
    values[get_local_id(0)] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    float all = values[0];
    for (int i = 1; i < GROUP; i++) all = is_maximum ? fmax(all, values[i]) : all + values[i];
    return all;
}

float row_maximum(local float *values, int n, global const float *x) {
    float top = -INFINITY;
    for (int i = get_local_id(0); i < n; i += GROUP) top = fmax(top, x[i]);
    return reduce(values, top, true);
}

float row_mean(local float *values, int n, global const float *x) {
    float sum = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) sum += x[i];
    return reduce(values, sum, false) / n;
}

// The factor that gives a row a variance of 1.
float row_scale(local float *values, int n, global const float *x, float mean) {
    float squares = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) squares += (x[i] - mean) * (x[i] - mean);
    return rsqrt(reduce(values, squares, false) / n + 1e-5f);
}

void row_softmax(local float *values, int n, global float *x) {
    float top = row_maximum(values, n, x), sum = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) sum += x[i] = exp(x[i] - top);
    sum = reduce(values, sum, false);
    for (int i = get_local_id(0); i < n; i += GROUP) x[i] /= sum;
}

// GELU multiplies v by this gate. It is the usual (1 + tanh(u)) / 2, written as the logistic function of 2u, which costs less.
#define GELU_SLOPE 1.5957691216f
#define GELU_CUBIC 0.044715f
float gelu_gate(float v) { return 1 / (1 + exp(-GELU_SLOPE * (v + GELU_CUBIC * v * v * v))); }

kernel void layer_norm(int n, global const float *x, global const float *weight, global const float *bias, global float *out) {
    local float values[GROUP];
    x += get_group_id(0) * n, out += get_group_id(0) * n;
    float mean = row_mean(values, n, x);
    float scale = row_scale(values, n, x, mean);
    for (int i = get_local_id(0); i < n; i += GROUP) out[i] = (x[i] - mean) * scale * weight[i] + bias[i];
}

kernel void softmax(int n, global float *rows) {
    local float values[GROUP];
    row_softmax(values, n, rows + get_group_id(0) * n);
}

kernel void gelu(global float *x) { x[get_global_id(0)] *= gelu_gate(x[get_global_id(0)]); }

// The first index of the largest value. A float holds any index of a vocabulary exactly.
kernel void argmax(int n, global const float *x, global int *out) {
    local float values[GROUP];
    float top = -INFINITY;
    int best = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) {
        if (x[i] > top) top = x[i], best = i;
    }
    bool is_top = top == reduce(values, top, true);
    float first = -reduce(values, is_top ? -best : -n, true);
    if (get_local_id(0) == 0) *out = first;
}
