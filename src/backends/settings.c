#include "backends/settings.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"

static const double MEGABYTE = 1e6;

static int32_t chosen_or(int32_t chosen, int32_t otherwise) {
    return chosen ? chosen : otherwise;
}

void kl_settle_limits(kl_backend *backend, const kl_backend_settings *settings,
                      kl_numerics numerics, kl_device_defaults defaults) {
    const keel_options *options = &settings->options;
    keel_runtime_info *info = &backend->info;
    info->numerics = kl_numerics_name(numerics);
    info->numerics_version = kl_numerics_version(numerics);
    info->block_size = options->block_size;
    info->max_model_len = chosen_or(options->max_model_len, settings->context_length);
    info->max_num_seqs = chosen_or(options->max_num_seqs, defaults.max_num_seqs);
    info->max_num_batched_tokens =
        chosen_or(options->max_num_batched_tokens, defaults.max_num_batched_tokens);
}

keel_status kl_settle_pool(kl_backend *backend, const kl_backend_settings *settings,
                           size_t page_bytes, size_t preferred_bytes, size_t available_bytes,
                           keel_error *error) {
    const keel_options *options = &settings->options;
    keel_runtime_info *info = &backend->info;
    const size_t page_size = (size_t)info->block_size;
    /* Slots are numbered in 32 bits. */
    const size_t affordable = KL_MIN(available_bytes / page_bytes, INT32_MAX / page_size);
    const size_t one_sequence = KL_CEIL_DIV((size_t)info->max_model_len, page_size);
    const size_t preferred = KL_MAX(preferred_bytes / page_bytes, one_sequence);
    const size_t pages =
        options->num_blocks ? (size_t)options->num_blocks : KL_MIN(preferred, affordable);
    const double page_megabytes = (double)page_bytes / MEGABYTE;
    if (!affordable) {
        return KL_FAIL(error, KEEL_OUT_OF_MEMORY,
                       "no memory is left for the KV cache after the weights and buffers; lower "
                       "--max-num-batched-tokens%s, or use a smaller model",
                       strcmp(info->device, "cpu") ? ", raise --gpu-memory-utilization" : "");
    }
    if (pages > affordable) {
        return KL_FAIL_FIELD(error, KEEL_OUT_OF_MEMORY, "num_blocks",
                             "%zu KV pages need %.0f MB but %.0f MB are available; lower "
                             "--num-blocks to %zu or less",
                             pages, (double)pages * page_megabytes,
                             (double)available_bytes / MEGABYTE, affordable);
    }
    info->num_blocks = (int32_t)pages;
    if (pages >= one_sequence) return KEEL_OK;
    if (options->max_model_len) {
        return KL_FAIL_FIELD(
            error, KEEL_OUT_OF_MEMORY, "max_model_len",
            "a sequence of %d tokens needs %zu KV pages (%.0f MB) but there %s "
            "%zu; lower --max-model-len to %zu%s",
            info->max_model_len, one_sequence, (double)one_sequence * page_megabytes,
            options->num_blocks ? "are" : "is memory for", pages, pages * page_size,
            options->num_blocks ? " or raise --num-blocks" : "");
    }
    kl_add_notice(backend, "The KV pool limits the context to %zu of the model's %d tokens.",
                  pages * page_size, info->max_model_len);
    info->max_model_len = (int32_t)(pages * page_size);
    return KEEL_OK;
}

void kl_add_notice(kl_backend *backend, const char *format, ...) {
    size_t used = strlen(backend->notice);
    if (used && used + 1 < sizeof backend->notice) backend->notice[used++] = ' ';
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(backend->notice + used, sizeof backend->notice - used, format, arguments);
    va_end(arguments);
    backend->info.notice = backend->notice;
}
