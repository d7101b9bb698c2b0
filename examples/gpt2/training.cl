// The kernels of training, which are compiled after kernels.cl. A name that starts with d_ is the loss's gradient for that tensor.
// No two work-items add to the same number, so the results do not depend on the order in which they run.

// A work-item for each channel of each row. The token table is indexed by a loaded value, so the launch states its extent.
kernel void embed(int channels, int sequence, global const int *text, global const float *tokens, global const float *positions,
                  global float *out) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i >= channels) return;
    out[row * channels + i] = tokens[text[row] * channels + i] + positions[row % sequence * channels + i];
}

// A work-item for each channel, since several rows may have the same token.
kernel void embed_backward(int channels, int sequence, int rows, global const int *text, global const float *d_out,
                           global float *d_tokens, global float *d_positions) {
    int i = get_global_id(0);
    if (i >= channels) return;
    for (int row = 0; row < rows; row++) {
        float d = d_out[row * channels + i];
        d_tokens[text[row] * channels + i] += d;
        d_positions[row % sequence * channels + i] += d;
    }
}

kernel void add_bias(int n, global const float *bias, global float *x) {
    int i = get_global_id(0), row = get_global_id(1);
    if (i < n) x[row * n + i] += bias[i];
}

kernel void bias_backward(int n, int rows, global const float *d_out, global float *d_bias) {
    int i = get_global_id(0);
    if (i >= n) return;
    float sum = 0;
    for (int row = 0; row < rows; row++) sum += d_out[row * n + i];
    d_bias[i] += sum;
}

// Adds to d_x, which already holds the gradient that came along the residual path. It leaves each row's mean and scale for the next kernel.
kernel void layer_norm_backward(int n, global const float *x, global const float *weight, global const float *d_out, global float *d_x,
                                global float *means, global float *scales) {
    local float values[GROUP];
    int row = get_group_id(0);
    x += row * n, d_out += row * n, d_x += row * n;
    float mean = row_mean(values, n, x);
    float scale = row_scale(values, n, x, mean);
    float sum = 0, product = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) {
        float d = d_out[i] * weight[i];
        sum += d;
        product += d * (x[i] - mean) * scale;
    }
    sum = reduce(values, sum, false);
    product = reduce(values, product, false);
    for (int i = get_local_id(0); i < n; i += GROUP) d_x[i] += scale * (d_out[i] * weight[i] - (sum + (x[i] - mean) * scale * product) / n);
    if (get_local_id(0) == 0) means[row] = mean, scales[row] = scale;
}

kernel void layer_norm_weight_backward(int n, int rows, global const float *x, global const float *means, global const float *scales,
                                       global const float *d_out, global float *d_weight) {
    int i = get_global_id(0);
    if (i >= n) return;
    float sum = 0;
    for (int row = 0; row < rows; row++) sum += d_out[row * n + i] * (x[row * n + i] - means[row]) * scales[row];
    d_weight[i] += sum;
}

// The rows form squares of n by n, in which each position sees itself and those before it.
kernel void causal_softmax(int n, global float *rows) {
    local float values[GROUP];
    int row = get_group_id(0), seen = row % n + 1;
    global float *x = rows + row * n;
    row_softmax(values, seen, x);
    for (int i = seen + get_local_id(0); i < n; i += GROUP) x[i] = 0;
}

// Turns the gradient of the shares into that of the scores, in place.
kernel void softmax_backward(int n, global const float *shares, global float *d) {
    local float values[GROUP];
    int row = get_group_id(0);
    shares += row * n, d += row * n;
    float sum = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) sum += shares[i] * d[i];
    sum = reduce(values, sum, false);
    for (int i = get_local_id(0); i < n; i += GROUP) d[i] = shares[i] * (d[i] - sum);
}

kernel void gelu_forward(int n, global const float *x, global float *out) {
    int i = get_global_id(0);
    if (i < n) out[i] = x[i] * gelu_gate(x[i]);
}

// Turns the gradient of the output into that of x, in place.
kernel void gelu_backward(int n, global const float *x, global float *d) {
    int i = get_global_id(0);
    if (i >= n) return;
    float v = x[i], gate = gelu_gate(v);
    d[i] *= gate + v * gate * (1 - gate) * GELU_SLOPE * (1 + 3 * GELU_CUBIC * v * v);
}

// Writes each row's cross-entropy, and replaces its logits by the gradient of the batch's mean, in which it has this share.
kernel void classify(int n, float share, global const int *targets, global float *logits, global float *losses) {
    local float values[GROUP];
    int row = get_group_id(0), target = targets[row];
    global float *x = logits + row * n;
    float top = row_maximum(values, n, x);
    float sum = 0, chosen = 0;
    for (int i = get_local_id(0); i < n; i += GROUP) {
        if (i == target) chosen = x[i] - top;
        sum += x[i] = exp(x[i] - top);
    }
    sum = reduce(values, sum, false);
    chosen = reduce(values, chosen, false);
    for (int i = get_local_id(0); i < n; i += GROUP) x[i] = (x[i] / sum - (i == target)) * share;
    if (get_local_id(0) == 0) losses[row] = log(sum) - chosen;
}

// The moments start at zero, and the two corrections undo the bias that this gives them.
kernel void adamw(ulong n, global float *parameters, global const float *gradients, global float *means, global float *squares,
                  float rate, float decay, float beta1, float beta2, float correction1, float correction2, float epsilon) {
    size_t i = get_global_id(0);
    if (i >= n) return;
    float gradient = gradients[i];
    float mean = beta1 * means[i] + (1 - beta1) * gradient;
    float square = beta2 * squares[i] + (1 - beta2) * gradient * gradient;
    means[i] = mean;
    squares[i] = square;
    parameters[i] -= rate * (mean * correction1 / (sqrt(square * correction2) + epsilon) + decay * parameters[i]);
}
