// The macros of a generated kernel as plain OpenCL C. None leaves a check behind that the analysis could learn from.

typedef global int *Pointer;

#define POINTERS global int *a, global int *b, global int *out, global int *in
#define ENTER
#define TRACE
#define PASS
#define TURN

#define INT(x, op, y) (x op y)
#define SHIFT(x, op, count, mask) (x op count)
#define WITHIN(type, x, low, high) x
#define DIVISOR(type, x) x
#define ROOMY(type, place) place
#define STEP(x) x

#define LOAD(p, i) p[i]
#define STORE(p, i, value) p[i] = value
#define ADD(p, i, value) atomic_add(&p[i], value)
#define VLOAD(n, p, i) vload##n(i, p).s1
#define VSTORE(n, p, i, value) vstore##n((int##n)(value), i, p)
