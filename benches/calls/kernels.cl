kernel void empty(global float *a, global float *b) {}

// The peers of the vector routines. A sum has no kernel of one line, so that of `dot` only reads as much.
kernel void axpy(global float *y, global const float *x) { y[get_global_id(0)] += 2 * x[get_global_id(0)]; }
kernel void scal(global float *y, global const float *x) { y[get_global_id(0)] *= 2; }
kernel void dot_(global float *y, global const float *x) { if (y[get_global_id(0)] * x[get_global_id(0)] == 7) y[get_global_id(0)] = 0; }
