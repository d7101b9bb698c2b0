// The definitions that the kernels need as OpenCL C, and so on CUDA.
#pragma OPENCL FP_CONTRACT OFF

#define KERNEL(name) kernel void name
#define LANE ((int)(get_global_id(0) % LANES))

#if LANES == 1
// On a CPU a few work-items share the turns of a loop. PoCL vectorises within one much better than across them.
#define EACH_SAMPLE(i)                                                                                      \
    for (int share_ = (count - 1) / (int)get_global_size(0) + 1, i = (int)get_global_id(0) * share_,        \
             end_ = i + min(share_, count - i); i < end_; i++)
#define EACH(i) APART EACH_SAMPLE(i)
#define EACH_ROW EACH_SAMPLE
#else
// On a GPU each takes one turn.
#define TURN(i, number) for (int i = number, turn_ = number < (size_t)count; turn_; turn_ = 0)
#define EACH_SAMPLE(i) TURN(i, get_global_id(0))
#define EACH EACH_SAMPLE
#define EACH_ROW(row) TURN(row, get_global_id(0) / LANES)
#endif

// A layer that works in place would fail the compiler's own check for overlap. Lines are short, so their ends are masked.
#if LANES == 1 && defined(__clang__) && defined(__AVX2__)
#pragma clang diagnostic ignored "-Wpass-failed"
#define APART _Pragma("clang loop vectorize(assume_safety) vectorize_predicate(enable) interleave_count(1)")
#else
#define APART
#endif
