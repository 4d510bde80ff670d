#include "verify/probe_prompts.h"

#include <stdlib.h>

#include "verify/failure.h"

#define REFUSE(error, ...) VERIFY_FAIL_AS(error, KEEL_INVALID_ARGUMENT, __VA_ARGS__)

enum { FEWEST_SENTENCE_TOKENS = 8, TOKEN_STRIDE = 7919 /* a prime */ };

/* Two records compare only if their prompts are equal, so these never change. */
static const char *const SENTENCES[PROBE_MOST_PROMPTS] = {
    "The capital city of France is Paris, which stands on the river Seine.",
    "Water is made of hydrogen and oxygen, and it freezes at zero degrees.",
    "Once upon a time, there was a fox who lived at the edge of a dark forest.",
    "One, two, three, four, five, six, seven, eight, nine, ten.",
    "Every morning the baker lights the oven and sets out the first loaves of bread.",
    "In a binary search, each step cuts the remaining range in half.",
    "Dear neighbour, thank you very much for watering the plants while we were away.",
    "Monday, Tuesday, Wednesday and Thursday are followed by Friday.",
    "A triangle has three sides, and its angles add up to one hundred and eighty degrees.",
    "She opened the door and saw that the whole garden was covered in snow.",
    "To make a cup of tea, first fill the kettle and bring the water to a boil.",
    "Bees carry pollen from flower to flower, and turn the nectar into honey.",
    "When the train left the station, the old man took off his hat and fell asleep.",
    "Light from the sun takes about eight minutes to reach the Earth.",
    "Most ships have a keel, which runs along the bottom from the bow to the stern.",
    "If you mix blue paint with yellow paint, the colour that you get is green.",
};

void probe_write_prose(buffer *out, int32_t index, int32_t sentences) {
    for (int32_t i = 0; i < sentences - 1; i++) {
        buffer_format(out, "%s ", SENTENCES[(index + i) % PROBE_MOST_PROMPTS]);
    }
    const char *last = SENTENCES[(index + sentences - 1) % PROBE_MOST_PROMPTS];
    buffer_append(out, last, (size_t)(strrchr(last, ' ') - last));
}

static keel_status cut_prose(probe_engine *engine, int32_t index, int32_t *tokens, int32_t length,
                             keel_error *error) {
    int32_t count = 0;
    if (engine->tokenize) {
        buffer text = {0};
        probe_write_prose(&text, index, length / FEWEST_SENTENCE_TOKENS + 2);
        const keel_status status =
            text.failed ? VERIFY_FAIL_MEMORY(error)
                        : engine->tokenize(engine, text.data, tokens, length, &count, error);
        buffer_free(&text);
        VERIFY_TRY(status);
    }
    for (; count < length; count++) {
        const int64_t serial = (int64_t)count * (PROBE_MOST_PROMPTS + 1) + index + 1;
        tokens[count] = (int32_t)(serial * TOKEN_STRIDE % engine->vocabulary);
    }
    return KEEL_OK;
}

keel_status probe_tokenize(probe_engine *engine, const char *const *texts, probe_prompts *prompts,
                           keel_error *error) {
    prompts->tokens = calloc(PROBE_MOST_ROWS, sizeof *prompts->tokens);
    if (!prompts->tokens) return VERIFY_FAIL_MEMORY(error);
    if (texts && !engine->tokenize) return REFUSE(error, "--prompt needs a model with a tokenizer");
    for (int32_t i = 0, used = 0; i < prompts->count; used += prompts->lengths[i++]) {
        int32_t *tokens = prompts->tokens + used, *length = &prompts->lengths[i];
        const int32_t room = PROBE_MOST_ROWS - used;
        if (texts) VERIFY_TRY(engine->tokenize(engine, texts[i], tokens, room, length, error));
        if (*length < 1) return REFUSE(error, "prompt %d has no tokens", i);
        if (*length > room) {
            return REFUSE(error, "the prompts have more than %d tokens in all", PROBE_MOST_ROWS);
        }
        if (!texts) VERIFY_TRY(cut_prose(engine, i, tokens, *length, error));
    }
    return KEEL_OK;
}
