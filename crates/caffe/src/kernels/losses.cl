// Softmax, and the layers that sum a measure of each item.
//
// Such a kernel leaves each item's measure in `values`, and in `counted` whether the item counts. A loss also leaves its
// derivatives by its first bottom in `slopes`.

// `partials` are sums of `counted`, and of the values that count. A `fixed` divisor of 0 stands for the first of them.
KERNEL(take_mean)(int count, Channels s, float fixed, In partials, Out divisor, Out mean) {
    EACH_SAMPLE(i) {
        float counted = total(s, partials, 0, 0);
        divisor[i] = fixed > 0 ? fixed : counted > 1 ? counted : 1;
        mean[i] = total(s, partials, 0, 1) / divisor[i];
    }
}

KERNEL(loss_back)(int count, float sign, In divisor, In dy, In slopes, Out dx) {
    EACH(i) dx[i] = slopes[i] * (sign * dy[0] / divisor[0]);
}

KERNEL(squared_loss)(int count, In a, In b, Out slopes, Out counted, Out values) {
    EACH(i) {
        float difference = a[i] - b[i];
        slopes[i] = difference;
        counted[i] = 1;
        values[i] = difference * difference / 2;
    }
}

// As in Caffe, a target is cut to an integer before it is compared with `ignored`.
KERNEL(cross_entropy_loss)(int count, float ignored, In scores, In targets, Out slopes, Out counted, Out values) {
    EACH_SAMPLE(i) {
        float x = scores[i], target = targets[i];
        int counts = trunc(target) != ignored;
        slopes[i] = counts ? 1 / (1 + exp(-x)) - target : 0;
        counted[i] = counts;
        values[i] = counts ? log(1 + exp(-fabs(x))) - x * (target - (x >= 0)) : 0;
    }
}

KERNEL(contrastive_loss)(int count, int len, float margin, int is_legacy, In a, In b, In similar, Out slopes, Out counted,
                         Out values) {
    EACH_SAMPLE(i) {
        float square = 0, factor = 1;
        for (int at = i * len; at < (i + 1) * len; at++) square += (a[at] - b[at]) * (a[at] - b[at]);
        float loss = square, gap = margin - (is_legacy ? square : sqrt(square));
        if (trunc(similar[i]) == 0) {
            loss = gap < 0 ? 0 : is_legacy ? gap : gap * gap;
            factor = gap <= 0 ? 0 : is_legacy ? -1 : -gap / (sqrt(square) + 1e-4f);
        }
        for (int at = i * len; at < (i + 1) * len; at++) slopes[at] = factor * (a[at] - b[at]);
        counted[i] = 1;
        values[i] = loss / 2;
    }
}

// Classes. An item is a sample, whose scores are `inner` apart. A label that is no class is ignored.

#define EACH_CLASS(at, sample)                                                                     \
    for (uint at = (sample) / inner * classes * inner + (sample) % inner, left_ = classes; left_; left_--, at += inner)
#define LABELLED(sample) ((sample) / inner * classes * inner + (sample) % inner + (uint)labels[sample] * inner)
#define COUNTS(sample) (labels[sample] >= 0 && labels[sample] < classes && labels[sample] != ignored)

#define SOFTMAX                                                             \
    EACH_SAMPLE(i) {                                                        \
        float largest = -FLT_MAX, sum = 0;                                  \
        EACH_CLASS(at, i) largest = x[at] > largest ? x[at] : largest;      \
        EACH_CLASS(at, i) sum += y[at] = exp(x[at] - largest);              \
        EACH_CLASS(at, i) y[at] /= sum;                                     \
    }

#define SOFTMAX_BACK                                                        \
    EACH_SAMPLE(i) {                                                        \
        float sum = 0;                                                      \
        EACH_CLASS(at, i) sum += dy[at] * y[at];                            \
        EACH_CLASS(at, i) dx[at] = (dy[at] - sum) * y[at];                  \
    }

KERNEL(softmax_narrow)(int count, int classes, int inner, In x, Out y) { SOFTMAX }
KERNEL(softmax_narrow_back)(int count, int classes, int inner, In y, In dy, Out dx) { SOFTMAX_BACK }

#if LANES > 1
// On a GPU a whole group takes a sample that has many classes.
#define EACH_OWN_CLASS(at)                                                                                  \
    for (uint sample_ = get_group_id(0), class_ = get_local_id(0), at = (sample_ / inner * classes + class_) * inner + sample_ % inner; \
         class_ < (uint)classes; class_ += GROUP, at += GROUP * inner)

// Replaces `value` in each work-item by the combination of all, where `a` and `b` are two of them.
#define ACROSS_GROUP(value, combination)                                  \
    shared[get_local_id(0)] = value;                                      \
    for (uint apart = GROUP / 2; apart > 0; apart /= 2) {                 \
        barrier(CLK_LOCAL_MEM_FENCE);                                     \
        if (get_local_id(0) < apart) {                                    \
            float a = shared[get_local_id(0)], b = shared[get_local_id(0) + apart]; \
            shared[get_local_id(0)] = combination;                        \
        }                                                                 \
    }                                                                     \
    barrier(CLK_LOCAL_MEM_FENCE);                                         \
    value = shared[0];                                                    \
    barrier(CLK_LOCAL_MEM_FENCE)

KERNEL(softmax_wide)(int count, int classes, int inner, In x, Out y) {
    local float shared[GROUP];
    float largest = -FLT_MAX, sum = 0;
    EACH_OWN_CLASS(at) largest = x[at] > largest ? x[at] : largest;
    ACROSS_GROUP(largest, b > a ? b : a);
    EACH_OWN_CLASS(at) sum += y[at] = exp(x[at] - largest);
    ACROSS_GROUP(sum, a + b);
    EACH_OWN_CLASS(at) y[at] /= sum;
}

KERNEL(softmax_wide_back)(int count, int classes, int inner, In y, In dy, Out dx) {
    local float shared[GROUP];
    float sum = 0;
    EACH_OWN_CLASS(at) sum += dy[at] * y[at];
    ACROSS_GROUP(sum, a + b);
    EACH_OWN_CLASS(at) dx[at] = (dy[at] - sum) * y[at];
}
#else
// On a CPU a group is one work-item.
KERNEL(softmax_wide)(int count, int classes, int inner, In x, Out y) { SOFTMAX }
KERNEL(softmax_wide_back)(int count, int classes, int inner, In y, In dy, Out dx) { SOFTMAX_BACK }
#endif

// `slopes` come as the softmax.
KERNEL(log_loss)(int count, int classes, int inner, float ignored, In labels, Out slopes, Out counted, Out values) {
    EACH_SAMPLE(i) {
        float chance = COUNTS(i) ? slopes[LABELLED(i)] : 1;
        if (COUNTS(i)) slopes[LABELLED(i)] = chance - 1;
        else EACH_CLASS(at, i) slopes[at] = 0;
        counted[i] = COUNTS(i);
        values[i] = -log(chance < FLT_MIN ? FLT_MIN : chance);
    }
}

// As in Caffe 1.0, the higher class wins a tie.
KERNEL(find_hits)(int count, int classes, int inner, float ignored, int top_k, In labels, In scores, Out counted, Out values) {
    EACH_SAMPLE(i) {
        int better = top_k;
        if (COUNTS(i) && scores[LABELLED(i)] == scores[LABELLED(i)]) {
            uint own = LABELLED(i);
            better = 0;
            EACH_CLASS(at, i) better += scores[at] > scores[own] || (scores[at] == scores[own] && at > own);
        }
        counted[i] = COUNTS(i);
        values[i] = better < top_k;
    }
}
