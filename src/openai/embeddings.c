/* The response of /v1/embeddings. */
#include <openssl/evp.h>

#include "openai/reply.h"

static void write_base64(buffer *out, const buffer *bytes) {
    enum { PIECE = 768 }; /* whole groups of three bytes */
    unsigned char digits[PIECE / 3 * 4 + 1];
    buffer_text(out, "\"");
    for (size_t done = 0; done < bytes->length; done += PIECE) {
        const size_t count = bytes->length - done < PIECE ? bytes->length - done : PIECE;
        const int length =
            EVP_EncodeBlock(digits, (const unsigned char *)bytes->data + done, (int)count);
        buffer_append(out, digits, (size_t)length);
    }
    buffer_text(out, "\"");
}

static void write_floats(buffer *out, const buffer *values) {
    buffer_text(out, "[");
    for (size_t i = 0; i < values->length / sizeof(float); i++) {
        buffer_comma(out);
        buffer_float(out, ((const float *)values->data)[i]);
    }
    buffer_text(out, "]");
}

void write_embeddings(buffer *out, const openai_call *call) {
    buffer_text(out, "{\"object\":\"list\"");
    write_provenance(out, call, false);
    buffer_text(out, ",\"data\":[");
    for (size_t i = 0; i < call->choice_count; i++) {
        buffer_comma(out);
        buffer_format(out, "{\"object\":\"embedding\",\"index\":%zu,\"embedding\":", i);
        (call->request.base64 ? write_base64 : write_floats)(out, &call->choices[i].embedding);
        buffer_text(out, "}");
    }
    const size_t tokens = openai_call_usage(call).prompt_tokens;
    buffer_format(out, "],\"usage\":{\"prompt_tokens\":%zu,\"total_tokens\":%zu}}", tokens, tokens);
}
