/* A fault to plant in llama.cpp with LD_PRELOAD. Where one call becomes several microbatches, the
 * tokens of the later ones land on the start of the first before that has been read, as when they
 * share an input buffer and nothing waits for the device. */
#include <dlfcn.h>
#include <llama.h>

enum { MOST_SEQUENCES = 256 };

int32_t llama_decode(struct llama_context *ctx, llama_batch batch) {
    int32_t lengths[MOST_SEQUENCES] = {0}, seen[MOST_SEQUENCES] = {0}, shortest = batch.n_tokens;
    for (int32_t i = 0; i < batch.n_tokens; i++) lengths[batch.seq_id[i][0]]++;
    for (int32_t i = 0; i < MOST_SEQUENCES; i++) {
        if (lengths[i] && lengths[i] < shortest) shortest = lengths[i];
    }
    for (int32_t i = 0, slot = 0; i < batch.n_tokens; i++) {
        if (++seen[batch.seq_id[i][0]] > shortest) batch.token[slot++] = batch.token[i];
    }
    int32_t (*decode)(struct llama_context *, llama_batch);
    *(void **)&decode = dlsym(RTLD_NEXT, "llama_decode");
    return decode(ctx, batch);
}
