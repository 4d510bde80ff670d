#include "backends/settings.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"

enum {
    LEAST_SNAPSHOTS = 6, /* what one conversation needs to find its earlier turns */
    USEFUL_SNAPSHOTS = 64,
    EMPTY_PAGES = 1 << 16 /* without attention, pages only hold the prefix cache's tokens */
};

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

static size_t pages_of_one_sequence(const keel_runtime_info *info) {
    return (size_t)KL_CEIL_DIV(info->max_model_len, info->block_size);
}

static keel_status refuse_any_pool(const keel_runtime_info *info, keel_error *error) {
    return KL_FAIL(error, KEEL_OUT_OF_MEMORY,
                   "no memory is left for the KV cache after the weights and buffers; lower "
                   "--max-num-batched-tokens%s, or use a smaller model",
                   strcmp(info->device, "cpu") ? ", raise --gpu-memory-utilization" : "");
}

/* ---- State slots ---- */

/* The slots that fit beside the pages that the user has asked for. */
static size_t room_for_slots(const keel_runtime_info *info, const keel_options *options,
                             const kl_pool_budget *budget) {
    size_t pages = options->max_model_len ? pages_of_one_sequence(info) : 1;
    if (options->num_blocks) pages = (size_t)options->num_blocks;
    const size_t page_bytes = KL_MIN(pages * budget->page_bytes, budget->available_bytes);
    return (budget->available_bytes - page_bytes) / budget->state_bytes;
}

/* Slots get up to half of the default pool. A chosen number of sequences gets its slots whatever
 * that takes, and a few for snapshots out of half of the memory that is left. */
static size_t default_slots(const keel_runtime_info *info, const keel_options *options,
                            const kl_pool_budget *budget) {
    const size_t seats = (size_t)info->max_num_seqs, room = room_for_slots(info, options, budget);
    const size_t share =
        budget->preferred_bytes / (budget->page_bytes ? 2 : 1) / budget->state_bytes;
    size_t least = (size_t)chosen_or(options->max_num_seqs, 1), useful = seats;
    if (!options->disable_prefix_caching) {
        if (room > least) least += KL_MIN((room - least) / 2, LEAST_SNAPSHOTS);
        useful += KL_MAX(3 * seats, USEFUL_SNAPSHOTS);
    }
    return KL_MAX(least, KL_MIN(useful, KL_MIN(share, room)));
}

/* Unless the user has chosen, running sequences leave a quarter of the slots to snapshots. */
static keel_status settle_seats(kl_backend *backend, const keel_options *options,
                                keel_error *error) {
    keel_runtime_info *info = &backend->info;
    const int32_t slots = info->num_state_slots;
    if (options->max_num_seqs > slots) {
        return KL_FAIL_FIELD(error, KEEL_INVALID_ARGUMENT, "num_state_slots",
                             "each running sequence needs a state slot; raise --num-state-slots to "
                             "%d or lower --max-num-seqs to %d",
                             options->max_num_seqs, slots);
    }
    const int32_t seats = options->disable_prefix_caching ? slots : slots - slots / 4;
    if (options->max_num_seqs || seats >= info->max_num_seqs) return KEEL_OK;
    kl_add_notice(backend, "The pool's %d state slots limit the running sequences to %d.", slots,
                  seats);
    info->max_num_seqs = seats;
    return KEEL_OK;
}

/* Takes the slots out of the budget. */
static keel_status settle_slots(kl_backend *backend, const keel_options *options,
                                kl_pool_budget *budget, keel_error *error) {
    keel_runtime_info *info = &backend->info;
    const size_t beside_a_page =
        budget->available_bytes - KL_MIN(budget->page_bytes, budget->available_bytes);
    const size_t affordable = beside_a_page / budget->state_bytes;
    if (!affordable) return refuse_any_pool(info, error);
    const bool chosen = options->num_state_slots != 0;
    const size_t slots =
        chosen ? (size_t)options->num_state_slots : default_slots(info, options, budget);
    const size_t bytes = slots * budget->state_bytes;
    if (slots > affordable) {
        return KL_FAIL_FIELD(error, KEEL_OUT_OF_MEMORY, chosen ? "num_state_slots" : "max_num_seqs",
                             "%zu recurrent states need %.0f MB but %.0f MB are available; lower "
                             "--%s to %zu or less",
                             slots, (double)bytes / MEGABYTE, (double)beside_a_page / MEGABYTE,
                             chosen ? "num-state-slots" : "max-num-seqs", affordable);
    }
    info->num_state_slots = (int32_t)slots;
    budget->available_bytes -= bytes;
    budget->preferred_bytes -= KL_MIN(bytes, budget->preferred_bytes);
    return settle_seats(backend, options, error);
}

/* ---- Pages ---- */

static size_t default_pages(const keel_runtime_info *info, const kl_pool_budget *budget) {
    size_t pages = budget->page_bytes ? budget->preferred_bytes / budget->page_bytes : EMPTY_PAGES;
    if (budget->most_pages) pages = KL_MIN(pages, budget->most_pages);
    return KL_MAX(pages, pages_of_one_sequence(info));
}

static keel_status settle_pages(kl_backend *backend, const keel_options *options,
                                const kl_pool_budget *budget, keel_error *error) {
    keel_runtime_info *info = &backend->info;
    const size_t page_size = (size_t)info->block_size, one_sequence = pages_of_one_sequence(info);
    size_t affordable = INT32_MAX / page_size; /* positions in the pool are numbered in 32 bits */
    if (budget->page_bytes) {
        affordable = KL_MIN(affordable, budget->available_bytes / budget->page_bytes);
    }
    if (!affordable) return refuse_any_pool(info, error);
    const size_t pages = options->num_blocks ? (size_t)options->num_blocks
                                             : KL_MIN(default_pages(info, budget), affordable);
    const double page_megabytes = (double)budget->page_bytes / MEGABYTE;
    if (pages > affordable) {
        return KL_FAIL_FIELD(error, KEEL_OUT_OF_MEMORY, "num_blocks",
                             "%zu KV pages need %.0f MB but %.0f MB are available; lower "
                             "--num-blocks to %zu or less",
                             pages, (double)pages * page_megabytes,
                             (double)budget->available_bytes / MEGABYTE, affordable);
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

keel_status kl_settle_pool(kl_backend *backend, const kl_backend_settings *settings,
                           kl_pool_budget budget, keel_error *error) {
    if (budget.state_bytes) KL_TRY(settle_slots(backend, &settings->options, &budget, error));
    return settle_pages(backend, &settings->options, &budget, error);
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
