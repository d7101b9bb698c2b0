// Shared code of the kernels for CPUs: a type as wide as a register, and loops that are written out.

#if defined(__AVX512F__) && !defined(DOUBLE)
#define LANES 16
#elif defined(__AVX512F__) || !defined(DOUBLE)
#define LANES 8
#else
#define LANES 4
#endif

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
typedef JOIN(T, LANES) Vector;
// Unlike vloadn, this is sure to be one instruction.
typedef struct __attribute__((packed)) { Vector value; } Unaligned;
#define AT(pointer) ((global Unaligned *)(pointer))->value

#define INLINE static inline __attribute__((always_inline))

// Loops of at most 4, 6 and 16 turns, written out. PoCL unrolls none, and the arrays would stay in memory.
#define TURN(i, turn, count, body) if (turn < count) { const int i = turn; body; }
#define FOUR(i, from, count, body) \
    TURN(i, from, count, body) TURN(i, from + 1, count, body) TURN(i, from + 2, count, body) TURN(i, from + 3, count, body)
#define EACH_VECTOR(i, count, body) FOUR(i, 0, count, body)
#define EACH_ROW(i, count, body) FOUR(i, 0, count, body) TURN(i, 4, count, body) TURN(i, 5, count, body)
#define EACH_LANE(i, count, body) \
    FOUR(i, 0, count, body) FOUR(i, 4, count, body) FOUR(i, 8, count, body) FOUR(i, 12, count, body)

