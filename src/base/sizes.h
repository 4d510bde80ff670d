/* Integer helpers. Arguments are evaluated more than once. */
#ifndef KEEL_BASE_SIZES_H
#define KEEL_BASE_SIZES_H

#define KL_MIN(a, b) ((a) < (b) ? (a) : (b))
#define KL_MAX(a, b) ((a) > (b) ? (a) : (b))
#define KL_CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define KL_ROUND_UP(a, b) (KL_CEIL_DIV(a, b) * (b))
#define KL_COUNT(array) (sizeof(array) / sizeof *(array))

#endif
