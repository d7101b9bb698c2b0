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

kernel void layer_norm(int n, global const float *x, global const float *weight, global const float *bias, global float *out) {
    local float values[GROUP];
    float sum = 0, squares = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) sum += x[i];
    float mean = reduce(values, sum, false) / n;
    for (int i = get_local_id(0); i < n; i += GROUP) squares += (x[i] - mean) * (x[i] - mean);
    float scale = rsqrt(reduce(values, squares, false) / n + 1e-5f);
    for (int i = get_local_id(0); i < n; i += GROUP) out[i] = (x[i] - mean) * scale * weight[i] + bias[i];
}

kernel void softmax(int n, global float *rows) {
    local float values[GROUP];
    global float *x = rows + get_group_id(0) * n;
    float top = -INFINITY, sum = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) top = fmax(top, x[i]);
    top = reduce(values, top, true);
    for (int i = get_local_id(0); i < n; i += GROUP) sum += x[i] = exp(x[i] - top);
    sum = reduce(values, sum, false);
    for (int i = get_local_id(0); i < n; i += GROUP) x[i] /= sum;
}

kernel void gelu(global float *x) {
    float v = x[get_global_id(0)];
    x[get_global_id(0)] = 0.5f * v * (1 + tanh(0.7978845608f * (v + 0.044715f * v * v * v)));
}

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
