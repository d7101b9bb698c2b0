// The macros of a generated kernel's twin, which records its accesses instead of making them. The twin also notes
// each operation that would be undefined, and goes on with an operand of 1.

// The `Record` of launch.rs.
typedef struct { long is_undefined, turns, spans[4][2]; } Record;

// The number of a parameter times 2^56, plus an offset in elements.
typedef long Pointer;

#define POINTERS global Record *records
#define ENTER \
    const Pointer a = 0, b = 1L << 56, out = 2L << 56, in = 3L << 56; \
    global Record *record = records + item;
#define TRACE global Record *record,
#define PASS record,
#define TURN if (++record->turns > 60) { record->is_undefined = 1; return; }

// Calls keep the twin quick to compile.
#define CALLED __attribute__((noinline))

CALLED long within(TRACE long x, long low, long high) {
    if (low <= x && x <= high) return x;
    record->is_undefined = 1;
    return 1;
}

// -1 could overflow.
CALLED long divisor(TRACE long x) {
    if (x != 0 && x != -1) return x;
    record->is_undefined = 1;
    return 1;
}

CALLED int *roomy_int(TRACE int *place) { *place = within(PASS *place, -(1 << 24), 1 << 24); return place; }
CALLED long *roomy_long(TRACE long *place) { *place = within(PASS *place, -(1L << 40), 1L << 40); return place; }

// Returns the value that `in` has at the second element, or at the only one. See `input_at` in launch.rs.
CALLED int touch(TRACE Pointer p, long index, int len) {
    long param = (p + (1L << 55)) >> 56, at = p - (param << 56) + within(PASS index, -(1L << 40), 1L << 40) * len;
    global long *span = record->spans[param];
    if (at < span[0]) span[0] = at;
    if (at + len > span[1]) span[1] = at + len;
    return (int)((at + (len > 1)) * 37 & 63) - 20;
}

#define INT(x, op, y) ((int)within(PASS (long)x op (long)y, -2147483648L, 2147483647L))
#define SHIFT(x, op, count, mask) (x op (count & mask))
#define WITHIN(type, x, low, high) ((type)within(PASS x, low, high))
#define DIVISOR(type, x) ((type)divisor(PASS x))
#define ROOMY(type, place) (*roomy_##type(PASS &place))
#define STEP(x) within(PASS x, -(1L << 40), 1L << 40)

#define LOAD(p, i) touch(PASS p, i, 1)
#define STORE(p, i, value) touch(PASS p, i, 1)
#define ADD(p, i, value) touch(PASS p, i, 1)
#define VLOAD(n, p, i) touch(PASS p, i, n)
#define VSTORE(n, p, i, value) touch(PASS p, i, n)
