/* A neural network, written by jaxflux. It uses no heap and no variable outside its functions.
   Arrays are flat, in row-major order, and must not overlap. */
#ifndef JAXFLUX_f2_H
#define JAXFLUX_f2_H

#ifdef __cplusplus
extern "C" {
#endif

#define F2_INPUT_SIZE 4
#define F2_OUTPUT_SIZE 1

/* Computes one sample.
   x: 4 values.
   y: 1 values.
   Its arrays take at most 68 bytes of stack. */
void f2(const float *x, float *y);

#ifdef __cplusplus
}
#endif

#endif
