/* Keel's own double-precision functions, for constants and logprobs. The C library's differ in
 * their last bits from one system to the next. kl_log and kl_exp are within 4 units in the last
 * place; kl_pow's error grows with |y log x|, to about 11 for a rotary base of a million. */
#ifndef KEEL_OPS_ELEMENTARY_H
#define KEEL_OPS_ELEMENTARY_H

double kl_log(double x);           /* x is positive and finite */
double kl_exp(double x);           /* |x| is at most 700 */
double kl_pow(double x, double y); /* kl_exp(y * kl_log(x)) */

#endif
