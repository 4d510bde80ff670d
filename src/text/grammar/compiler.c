#include "text/grammar/compiler.h"

#include <stdarg.h>
#include <stdio.h>

enum { BLOCK_BYTES = 32 << 10, BYTES_PER_STEP = 4, TABLE_STEPS = 32, PATH_BYTES = 600 };

struct kl_block {
    kl_block *previous;
    size_t used, size;
    uint64_t data[];
};

/* ---- Failures ---- */

void *kl_refuse(kl_compiler *compiler, keel_status status, const char *format, ...) {
    if (kl_failed(compiler)) return NULL;
    char message[sizeof compiler->error.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    kl_set_error(&compiler->error, status, "", "%s", message);
    compiler->located = false;
    return NULL;
}

void *kl_out_of_memory(kl_compiler *compiler) {
    return kl_refuse(compiler, KEEL_OUT_OF_MEMORY, "out of memory");
}

static void append_step(kl_buffer *path, const char *key) {
    kl_buffer_append(path, "/", 1);
    for (; *key; key++) {
        const char *escape = *key == '~' ? "~0" : *key == '/' ? "~1" : NULL;
        kl_buffer_append(path, escape ? escape : key, escape ? 2 : 1);
    }
}

/* Appends the pointer from `from` to `value`, if that lies inside it. */
static bool find_path(kl_buffer *path, json_t *from, const json_t *value) {
    if (from == value) return true;
    const size_t length = path->length;
    const char *key;
    size_t index;
    json_t *child;
    json_object_foreach(from, key, child) {
        append_step(path, key);
        if (find_path(path, child, value)) return true;
        path->length = length;
    }
    json_array_foreach(from, index, child) {
        char digits[24];
        snprintf(digits, sizeof digits, "%zu", index);
        append_step(path, digits);
        if (find_path(path, child, value)) return true;
        path->length = length;
    }
    return false;
}

void kl_locate_failure(kl_compiler *compiler, const char *name, const json_t *root,
                       const json_t *value, const char *key) {
    if (!kl_failed(compiler) || compiler->located) return;
    compiler->located = true;
    kl_buffer path = {0};
    if (find_path(&path, (json_t *)root, value) && key) append_step(&path, key);
    kl_prefix_error(&compiler->error, "%s%.*s", name, (int)KL_MIN(path.length, PATH_BYTES),
                    path.data ? path.data : "");
    free(path.data);
}

void kl_forgive(kl_compiler *compiler) {
    if (compiler->error.status != KEEL_OUT_OF_MEMORY && !compiler->out_of_steps)
        compiler->error.status = KEEL_OK;
}

/* ---- Work and memory ---- */

bool kl_spend(kl_compiler *compiler, size_t steps) {
    if (kl_failed(compiler)) return false;
    compiler->out_of_steps = steps > compiler->steps_left;
    if (!compiler->out_of_steps) {
        compiler->steps_left -= steps;
        return true;
    }
    kl_refuse(compiler, KEEL_INVALID_ARGUMENT, "too costly: a grammar may take %d steps to compile",
              KL_GRAMMAR_STEPS);
    return false;
}

void *kl_allocate(kl_compiler *compiler, size_t count, size_t size) {
    const size_t bytes = KL_ROUND_UP(count * size, sizeof(uint64_t));
    if (!kl_spend(compiler, bytes / BYTES_PER_STEP)) return NULL;
    kl_block *block = compiler->blocks;
    if (!block || block->size - block->used < bytes) {
        const size_t room = bytes + BLOCK_BYTES;
        block = calloc(1, sizeof *block + room);
        if (!block) return kl_out_of_memory(compiler);
        *block = (kl_block){.previous = compiler->blocks, .size = room};
        compiler->blocks = block;
    }
    block->used += bytes;
    return (char *)block->data + block->used - bytes;
}

void *kl_keep(kl_compiler *compiler, const void *bytes, size_t size) {
    void *copy = kl_allocate(compiler, size, 1);
    return copy && size ? memcpy(copy, bytes, size) : copy;
}

void kl_blocks_free(kl_block *blocks) {
    while (blocks) {
        kl_block *previous = blocks->previous;
        free(blocks);
        blocks = previous;
    }
}

bool kl_append(kl_compiler *compiler, kl_buffer *buffer, const void *bytes, size_t size) {
    if (!kl_spend(compiler, KL_CEIL_DIV(size, BYTES_PER_STEP))) return false;
    if (!kl_buffer_append(buffer, bytes, size)) kl_out_of_memory(compiler);
    return !kl_failed(compiler);
}

/* ---- Tables ---- */

void *kl_table_find(const json_t *table, kl_span key) {
    const json_t *entry = json_object_getn(table, key.data, key.length);
    void *value = NULL;
    if (entry) memcpy(&value, json_string_value(entry), sizeof value);
    return value;
}

void kl_table_add(kl_compiler *compiler, json_t *table, kl_span key, const void *value) {
    if (!kl_spend(compiler, TABLE_STEPS + key.length / BYTES_PER_STEP)) return;
    json_t *entry = json_stringn_nocheck((const char *)&value, sizeof value);
    if (json_object_setn_new_nocheck(table, key.data, key.length, entry) != 0)
        kl_out_of_memory(compiler);
}
