#include "engine/embedding.h"

#include <math.h>

/* The norm's own scale cancels. The products are exact in a double, and are summed in order. */
bool kl_embed(float *embedding, int32_t size, const float *hidden, const kl_op *head) {
    double squares = 0;
    for (int32_t i = 0; i < head->weight->columns; i++) {
        const double value = (double)hidden[i] * head->gain[i];
        if (!isfinite(value)) return false;
        if (i < size) squares += value * value;
    }
    const double length = squares > 0 ? sqrt(squares) : 1;
    for (int32_t i = 0; i < size; i++)
        embedding[i] = (float)((double)hidden[i] * head->gain[i] / length);
    return true;
}
