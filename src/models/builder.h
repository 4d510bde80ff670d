/* Binds a checkpoint's tensors to the ops of a plan.
 *
 * The first failure stays in `status`. Later calls then do nothing and give NULL, so that a block
 * reads as a plain list of ops. Tensors go by transformers' names, less the "model." in front. */
#ifndef KEEL_MODELS_BUILDER_H
#define KEEL_MODELS_BUILDER_H

#include "formats/weights.h"
#include "models/config.h"

/* An array that the plan points to, such as a gain widened to f32. */
typedef struct kl_vector {
    struct kl_vector *next;
    max_align_t values[];
} kl_vector;

void kl_vectors_free(kl_vector *first);

typedef struct kl_builder {
    const kl_config *config;
    kl_weights *weights;
    kl_plan *plan;
    kl_vector **vectors; /* the list that owns the plan's arrays */
    kl_warnings *warnings;
    keel_error *error;
    keel_status status;
    /* If set, this makes up each tensor in place of `weights`, and sets `status` if it cannot. */
    const kl_tensor *(*invent)(void *inventor, const char *name, size_t rank, int32_t rows,
                               int32_t columns);
    void *inventor;

    char scope[24]; /* put before the names of ops and tensors: "" or, say, "layers.3." */
    int32_t layer;  /* that is being added */
    int32_t residual;
    const char *buffer_roles[KL_MAX_BUFFERS];
} kl_builder;

/* The stored "<module>.<part>", or NULL. This neither checks it nor counts it as used. */
kl_stored_tensor *kl_builder_find(const kl_builder *builder, const char *module, const char *part);

/* Whether transformers saved only the body of a model, as it does for an embedding model. */
bool kl_builder_is_headless(const kl_builder *builder);

/* "<module>.weight", which must have this shape. */
const kl_tensor *kl_bind_matrix(kl_builder *builder, const char *module, int32_t rows,
                                int32_t columns);

/* "<module>.<part>", which must come to this many rows, in any number of dimensions. */
const kl_tensor *kl_bind_rows(kl_builder *builder, const char *module, const char *part,
                              int32_t rows, int32_t columns);

/* A copy of "<module>.<part>", which must have this length. */
float *kl_bind_vector(kl_builder *builder, const char *module, const char *part, int32_t length);

/* The gain of the norm `module`, as a factor. */
const float *kl_bind_gain(kl_builder *builder, const char *module, int32_t length);

/* Fails because of a bound tensor's type. */
void kl_builder_refuse(kl_builder *builder, const kl_tensor *tensor, const char *reason);

/* Memory that lives as long as the plan. */
void *kl_builder_allocate(kl_builder *builder, size_t bytes);

/* The same for floats that the caller makes from a tensor, whose name a trace then gives. */
float *kl_builder_vector_for(kl_builder *builder, const kl_tensor *tensor, size_t length);

/* The buffer with this role and width, which every layer uses in turn. `role` is borrowed. */
int32_t kl_builder_buffer(kl_builder *builder, const char *role, int32_t width);

void kl_builder_add(kl_builder *builder, const char *name, kl_op op);

/* Refuses tensors left unused that belong to the forward pass, and warns of the others. */
keel_status kl_builder_finish(const kl_builder *builder);

#endif
