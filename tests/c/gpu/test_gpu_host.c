/* The GPU backend's host side, on a driver that checks its calls and runs no kernel. */
#include <stdlib.h>

#include "backends/gpu/gpu_backend.h"
#include "backends/gpu/hopper_packing.h"
#include "backends/gpu/hopper_tiling.h"
#include "backends/gpu/step_inputs.h"
#include "base/sizes.h"
#include "models/model.h"
#include "support/testing.h"
#include "support/tiny_model.h"

enum {
    SHARED_LIMIT = 227 * 1024,
    MULTIPROCESSORS = 132,
    NAMED_BARRIERS = 15,
    MAX_COPIES = 8,
    MOST_FILLED_BYTES = 1 << 20,
    LONGEST = 40000
};

/* ---- The driver ---- */

typedef struct idle_gpu {
    kl_gpu gpu;
    int live, allocations_left, replays;
    bool closed;
    /* Uploads from pinned memory that no waited-for event covers yet. */
    struct {
        const void *from;
        void *bytes;
        size_t size;
        const kl_gpu_event *event;
    } copies[MAX_COPIES];
    void *pinned[MAX_COPIES];
    int pinned_count;
} idle_gpu;

static idle_gpu *idle(kl_gpu *gpu) {
    return (idle_gpu *)gpu;
}

static void do_nothing(kl_gpu *gpu) {
    (void)gpu;
}

static void close_gpu(kl_gpu *gpu) {
    idle(gpu)->closed = true;
}

static size_t free_bytes(kl_gpu *gpu) {
    return gpu->total_bytes;
}

static void *allocate(kl_gpu *gpu, size_t bytes) {
    if (idle(gpu)->allocations_left-- == 0) (void)KL_FAIL_MEMORY(&gpu->failure);
    if (gpu->failure.status != KEEL_OK) return NULL;
    idle(gpu)->live++;
    return test_allocate(bytes, 1);
}

static void release(kl_gpu *gpu, void *memory) {
    idle(gpu)->live -= memory != NULL;
    free(memory);
}

static void *allocate_pinned(kl_gpu *gpu, size_t bytes) {
    return idle(gpu)->pinned[idle(gpu)->pinned_count++] = allocate(gpu, bytes);
}

static void copy(kl_gpu *gpu, void *to, const void *from, size_t bytes) {
    if (gpu->failure.status == KEEL_OK) memcpy(to, from, bytes);
}

static void upload(kl_gpu *gpu, void *to, const void *from, size_t bytes) {
    idle_gpu *self = idle(gpu);
    copy(gpu, to, from, bytes);
    for (int i = 0; i < self->pinned_count; i++) {
        if (self->pinned[i] != from) continue;
        assert_null(self->copies[i].from);
        self->copies[i].from = from;
        self->copies[i].bytes = memcpy(test_allocate(bytes, 1), from, bytes);
        self->copies[i].size = bytes;
        self->copies[i].event = NULL;
    }
}

/* No kernel reads the result, so a large buffer need not take up memory. Writing its last byte
 * still shows a sanitizer whether the fill fits. */
static void fill(kl_gpu *gpu, void *memory, uint8_t byte, size_t bytes) {
    if (gpu->failure.status != KEEL_OK || !bytes) return;
    memset(memory, byte, KL_MIN(bytes, MOST_FILLED_BYTES));
    ((uint8_t *)memory)[bytes - 1] = byte;
}

static kl_gpu_kernel *find_kernel(kl_gpu *gpu, const char *module, const char *name) {
    (void)module, (void)name;
    return (kl_gpu_kernel *)gpu;
}

static void launch(kl_gpu *gpu, const kl_gpu_launch *how, const void *arguments) {
    assert_true(gpu && how->kernel && arguments && how->grid_x > 0);
    assert_in_range(how->grid_y, 1, 65535);
    assert_in_range(how->threads, 32, 1024);
}

static kl_gpu_graph *end_graph(kl_gpu *gpu) {
    return allocate(gpu, 1);
}

static void replay(kl_gpu *gpu, kl_gpu_graph *graph) {
    idle(gpu)->replays += graph != NULL;
}

static void destroy_graph(kl_gpu *gpu, kl_gpu_graph *graph) {
    release(gpu, graph);
}

static kl_gpu_event *create_event(kl_gpu *gpu) {
    return allocate(gpu, 1);
}

static void record(kl_gpu *gpu, kl_gpu_event *event) {
    for (int i = 0; i < MAX_COPIES; i++) {
        if (!idle(gpu)->copies[i].event) idle(gpu)->copies[i].event = event;
    }
}

/* A real copy may read its source as late as this. */
static void wait_for_event(kl_gpu *gpu, kl_gpu_event *event) {
    idle_gpu *self = idle(gpu);
    for (int i = 0; i < MAX_COPIES; i++) {
        if (!self->copies[i].from || self->copies[i].event != event) continue;
        assert_memory_equal(self->copies[i].from, self->copies[i].bytes, self->copies[i].size);
        free(self->copies[i].bytes);
        self->copies[i].from = NULL;
    }
}

static void destroy_event(kl_gpu *gpu, kl_gpu_event *event) {
    release(gpu, event);
}

static const kl_gpu_driver DRIVER = {
    do_nothing,      do_nothing,     close_gpu,     free_bytes, allocate,      release,
    allocate_pinned, release,        upload,        copy,       fill,          find_kernel,
    launch,          do_nothing,     end_graph,     replay,     destroy_graph, create_event,
    record,          wait_for_event, destroy_event, do_nothing, NULL};

static idle_gpu idle_gpu_with(int allocations) {
    return (idle_gpu){.gpu = {.driver = &DRIVER,
                              .kind = "cuda",
                              .name = "idle GPU",
                              .multiprocessors = MULTIPROCESSORS,
                              .total_bytes = (size_t)1 << 30,
                              .verified = true},
                      .allocations_left = allocations};
}

/* ---- The backend ---- */

static keel_model *model_of(tiny_model shape) {
    const kl_path folder = tiny_model_write(&shape);
    keel_model *model;
    keel_error error;
    assert_ok(keel_model_open(folder.text, &model, &error));
    tiny_model_remove(&folder);
    return model;
}

static int open_model(void **state) {
    *state = model_of(tiny_model_default());
    return 0;
}

static int close_model(void **state) {
    keel_model_close(*state);
    return 0;
}

static kl_backend_settings small_settings(void) {
    return (kl_backend_settings){.options = {.gpu_kernels = "auto",
                                             .block_size = 16,
                                             .max_num_seqs = 4,
                                             .max_num_batched_tokens = 600},
                                 .context_length = 1024};
}

static void test_each_failed_allocation_is_an_error_without_a_leak(void **state) {
    const kl_backend_settings settings = small_settings();
    keel_status status = KEEL_OUT_OF_MEMORY;
    for (int allowed = 0; status != KEEL_OK; allowed++) {
        idle_gpu gpu = idle_gpu_with(allowed);
        kl_backend *backend;
        keel_error error;
        status =
            kl_gpu_backend_create(&gpu.gpu, kl_model_plan(*state), &settings, &backend, &error);
        if (status == KEEL_OK) backend->methods->destroy(backend);
        assert_int_equal(status, gpu.allocations_left < 0 ? KEEL_OUT_OF_MEMORY : KEEL_OK);
        if (status != KEEL_OK) assert_non_null(strstr(error.message, " --"));
        assert_true(gpu.closed && gpu.live == 0);
    }
}

/* Its tensor cores do nothing. */
static keel_status start_ampere_card(void **state, const kl_backend_settings *settings,
                                     keel_error *error) {
    idle_gpu gpu = idle_gpu_with(-1);
    gpu.gpu.fastest = KL_AMPERE;
    kl_backend *backend;
    KL_TRY(kl_gpu_backend_create(&gpu.gpu, kl_model_plan(*state), settings, &backend, error));
    assert_string_equal(backend->info.numerics, "portable");
    assert_non_null(strstr(backend->info.notice, "not `ampere`: its tensor cores gave"));
    backend->methods->destroy(backend);
    return KEEL_OK;
}

static void test_a_card_says_what_it_cannot_run(void **state) {
    kl_backend_settings settings = small_settings();
    keel_error error;
    assert_ok(start_ampere_card(state, &settings, &error));

    settings.numerics_chosen = true;
    settings.numerics = KL_AMPERE;
    assert_int_equal(start_ampere_card(state, &settings, &error), KEEL_UNSUPPORTED);
    assert_non_null(strstr(error.message, "its tensor cores gave"));

    settings.numerics = KL_HOPPER;
    assert_int_equal(start_ampere_card(state, &settings, &error), KEEL_UNSUPPORTED);
    assert_non_null(strstr(error.message, "its fastest profile is `ampere`"));

    settings.options.gpu_kernels = "hopper";
    assert_int_equal(start_ampere_card(state, &settings, &error), KEEL_UNSUPPORTED);
    assert_non_null(strstr(error.message, "needs a Hopper GPU"));
}

static void test_queued_steps_keep_their_inputs(void **state) {
    enum { ROWS = 600 };
    const kl_backend_settings settings = small_settings();
    idle_gpu gpu = idle_gpu_with(-1);
    kl_backend *backend;
    keel_error error;
    assert_ok(kl_gpu_backend_create(&gpu.gpu, kl_model_plan(*state), &settings, &backend, &error));
    static int32_t tokens[ROWS], pages[64];
    static kl_readout readouts[ROWS];
    static kl_sample samples[ROWS];
    memset(samples, 0xff, sizeof samples);
    for (int32_t row = 0; row < ROWS; row++)
        readouts[row] = (kl_readout){.row = row, .sample = &samples[row]};
    for (int32_t i = 0; i < 7; i++) {
        const int32_t rows = i % 2 ? ROWS : 1;
        const kl_segment segment = {0, rows, i, pages, 0, 0};
        assert_ok(backend->methods->submit(
            backend, &(kl_step){rows, 1, rows, tokens, &segment, readouts}, &error));
    }
    assert_ok(backend->methods->wait(backend, &error));
    assert_int_equal(gpu.replays, 4);
    for (int32_t row = 0; row < ROWS; row++)
        assert_int_equal(samples[row].token, 0); /* delivered */
    for (int i = 0; i < MAX_COPIES; i++) assert_null(gpu.copies[i].from);
    backend->methods->destroy(backend);
}

/* The driver checks each grid. */
static void test_the_places_of_a_large_step_fit_its_grids(void **state) {
    (void)state;
    enum { ROWS = 17000 };
    tiny_model shape = tiny_model_default();
    shape.family = "qwen3_moe";
    shape.layers = shape.expert_interval = 1;
    shape.experts = shape.used_experts = shape.expert_size = 32;
    keel_model *model = model_of(shape);
    kl_backend_settings settings = small_settings();
    settings.options.max_num_batched_tokens = settings.context_length = ROWS;
    idle_gpu gpu = idle_gpu_with(-1);
    gpu.gpu.total_bytes = (size_t)8 << 30;
    kl_backend *backend;
    keel_error error;
    assert_ok(kl_gpu_backend_create(&gpu.gpu, kl_model_plan(model), &settings, &backend, &error));
    static int32_t tokens[ROWS], pages[ROWS];
    const kl_segment segment = {0, ROWS, 0, pages, 0, 0};
    assert_ok(
        backend->methods->submit(backend, &(kl_step){ROWS, 1, 0, tokens, &segment, NULL}, &error));
    assert_ok(backend->methods->wait(backend, &error));
    backend->methods->destroy(backend);
    keel_model_close(model);
}

/* ---- Tiles and spans ---- */

static kl_gpu_weights weights_of(kl_dtype dtype, int32_t inputs) {
    return (kl_gpu_weights){
        .parts = {{.strip_bytes = kl_hopper_strip_bytes(dtype, inputs), .dtype = (int32_t)dtype}},
        .part_count = 1};
}

static void test_codes_fill_their_words_exactly(void **state) {
    (void)state;
    for (kl_dtype dtype = (kl_dtype)KL_FLOAT_TYPE_COUNT; dtype < KL_DTYPE_COUNT; dtype++) {
        const kl_fragment_layout layout = kl_hopper_layout(dtype);
        uint32_t taken[8] = {0};
        for (int32_t field = 0; field < 8; field++) {
            int32_t done = 0;
            for (int i = 0; i < KL_MOST_CODE_PIECES && done < layout.code_bits; i++) {
                const kl_code_piece piece = kl_piece_of(layout, kl_field_word(layout, field), done);
                const uint32_t bits = ((1U << piece.bits) - 1)
                                      << (kl_field_shift(layout, field) + piece.shift);
                assert_in_range(piece.word, 0, layout.code_bits - 1);
                assert_int_equal(taken[piece.word] & bits, 0);
                taken[piece.word] |= bits;
                done += piece.bits;
            }
        }
        for (int32_t word = 0; word < layout.code_bits; word++) assert_int_equal(taken[word], 0xff);
    }
}

static void check_launch(kl_matmul_choice choice, const kl_matmul_arguments *sizes,
                         kl_kernel_set set) {
    assert_true(kl_variant_takes(choice.variant, &sizes->weights));
    assert_false(kl_variant_is_tall(choice.variant) && sizes->out.data);
    const bool may_halve = kl_dtype_block((kl_dtype)sizes->weights.parts[0].dtype) == 32 &&
                           kl_variant_is_narrow(choice.variant);
    assert_int_equal(sizes->inputs % (choice.tiling.chunk / (may_halve ? 2 : 1)), 0);
    assert_in_range(choice.shared_bytes, 1,
                    set == KL_MMA_KERNELS ? KL_MMA_SHARED_BYTES : SHARED_LIMIT);
    assert_true(set == KL_HOPPER_KERNELS ||
                choice.tiling.cluster_across * choice.tiling.cluster_down == 1);
    assert_in_range(choice.tiling.stages, 2, 32);
    assert_true(choice.tiling.relays <= choice.tiling.stages);
    assert_int_equal(choice.tiling.relays > 1, choice.variant->kind == KL_RELAY);
    assert_in_range(choice.threads, 96, 512);
    if (choice.tiling.relays > 1)
        assert_in_range(choice.tiling.strips * choice.tiling.groups / choice.variant->groups *
                            choice.tiling.relays,
                        2, NAMED_BARRIERS);
}

static void test_every_size_gets_a_tiling_that_can_launch(void **state) {
    (void)state;
    uint64_t seed = 1;
    float result;
    for (int i = 0; i < 40000; i++) {
        const kl_dtype dtype = (kl_dtype)(i % KL_DTYPE_COUNT);
        kl_matmul_arguments sizes = {.outputs =
                                         128 * test_random_between(&seed, 1, i % 2 ? 60 : 2000)};
        sizes.inputs = KL_MAX(kl_dtype_block(dtype), 128) * test_random_between(&seed, 1, 250);
        sizes.rows = test_random_between(&seed, 1, i % 11 ? 70 : 9000);
        sizes.weights = weights_of(dtype, sizes.inputs);
        sizes.out.data = test_random(&seed) % 3 ? &result : NULL; /* otherwise SwiGLU follows */
        sizes.norm.squares = test_random(&seed) % 2 ? &result : NULL;
        sizes.adds_to_output = sizes.out.data && test_random(&seed) % 2;
        const kl_kernel_set set = i < 20000 ? KL_HOPPER_KERNELS : KL_MMA_KERNELS;
        const kl_matmul_choice choice = kl_choose_matmul(
            &sizes, set, i % 7 ? MULTIPROCESSORS : test_random_between(&seed, 1, 150));
        check_launch(choice, &sizes, set);
        const int32_t row_tiles = KL_CEIL_DIV(sizes.rows, 8 * choice.tiling.groups);
        assert_int_equal(choice.tiling.down * choice.tiling.cluster_down, row_tiles);
        const int32_t across = KL_CEIL_DIV(sizes.outputs, KL_GPU_STRIP * choice.tiling.strips);
        const int32_t spare = choice.variant->kind == KL_DIRECT && choice.tiling.cluster_across > 1;
        assert_in_range(choice.tiling.across * choice.tiling.cluster_across, across,
                        across + spare);
        if (!kl_variant_is_narrow(choice.variant)) continue;
        assert_int_equal(choice.tiling.band, row_tiles);
        assert_int_equal(choice.blocks % row_tiles, 0); /* so that a block keeps its rows */
    }
}

static void test_a_tile_holds_an_experts_groups(void **state) {
    (void)state;
    uint64_t seed = 3;
    kl_gpu_expert_tile tile;
    float result;
    for (int i = 0; i < 10000; i++) {
        const kl_dtype dtype = (kl_dtype)(i % KL_DTYPE_COUNT);
        const int32_t count = test_random_between(&seed, 1, 600);
        const kl_kernel_set set = i < 5000 ? KL_HOPPER_KERNELS : KL_MMA_KERNELS;
        const int32_t groups = kl_choose_expert_tile_groups(
            test_random_between(&seed, 1, 80), set == KL_HOPPER_KERNELS && dtype == KL_BF16);
        kl_matmul_arguments sizes = {.experts = {&tile, count, groups, count},
                                     .rows = 8 * groups * count};
        sizes.outputs = 128 * test_random_between(&seed, 1, 40);
        sizes.inputs = 256 * test_random_between(&seed, 1, 20);
        sizes.weights = weights_of(dtype, sizes.inputs);
        sizes.out.data = test_random(&seed) % 2 ? &result : NULL;
        const kl_matmul_choice choice = kl_choose_matmul(
            &sizes, set, i % 7 ? MULTIPROCESSORS : test_random_between(&seed, 2, 150));
        assert_true(choice.tiling.groups * choice.tiling.cluster_down >= groups);
        assert_int_equal(choice.tiling.down, count); /* the next tile may be another expert's */
        check_launch(choice, &sizes, set);
    }
}

/* Gives the number of the row's spans. */
static int32_t check_row_spans(const kl_gpu_span *spans, const kl_gpu_span *end, int32_t splits,
                               int32_t saved) {
    int32_t takers[LONGEST / KL_SPLIT_KEYS + 1] = {0}, count = 0;
    for (bool more = true; more; count++) {
        assert_true(spans + count < end);
        const kl_gpu_span *span = &spans[count];
        assert_true(span->row == spans->row && span->split_step == spans->split_step);
        assert_true(span->split_step == 1 ? !span->folds : span->first_partial == saved);
        assert_true(span->split_count > 0 || span->folds);
        for (int32_t i = 0; i < span->split_count; i++) {
            assert_true(span->first_split + i * span->split_step < splits);
            takers[span->first_split + i * span->split_step]++;
        }
        more = span->split_step > 1 && !span->folds;
    }
    for (int32_t split = 0; split < splits; split++) assert_int_equal(takers[split], 1);
    return count;
}

static void check_spans(const kl_gpu_step *packed, const kl_step *step,
                        const kl_gpu_packing *packing) {
    const kl_gpu_span *span = packed->spans, *end = span + packed->span_count;
    int32_t saved = 0;
    for (int32_t row = 0; row < step->row_count; row++) {
        const int32_t splits = step->segments[row].first_position / KL_SPLIT_KEYS + 1;
        assert_int_equal(span->row, row);
        const int32_t count = check_row_spans(span, end, splits, saved);
        if (count > 1) saved += splits;
        span += count;
    }
    assert_true(saved <= packing->partial_capacity);
    for (; span < end; span++) assert_true(!span->split_step && !span->split_count && !span->folds);
}

static void test_spans_cover_each_split_once(void **state) {
    (void)state;
    enum { ROWS = 64 };
    static int32_t tokens[ROWS], pages[LONGEST / 16];
    const keel_runtime_info limits = {
        .max_model_len = LONGEST, .max_num_seqs = ROWS, .max_num_batched_tokens = ROWS};
    uint64_t seed = 2;
    for (int round = 0; round < 500; round++) {
        const kl_gpu_packing packing = {.page_size = 16,
                                        .group = 4,
                                        .busy_spans = test_random_between(&seed, 1, 70),
                                        .partial_capacity = 400,
                                        .readout_capacity = ROWS};
        kl_segment segments[ROWS];
        const int32_t rows = test_random_between(&seed, 1, round % 2 ? 4 : ROWS);
        for (int32_t row = 0; row < rows; row++) {
            const int32_t longest = test_random(&seed) % 4 ? 700 : LONGEST;
            segments[row] =
                (kl_segment){row, 1, test_random_between(&seed, 0, longest - 1), pages, 0, 0};
        }
        const kl_step step = {rows, rows, 0, tokens, segments, NULL};
        const kl_gpu_shape shape =
            round % 3 ? kl_gpu_exact_shape(&packing, &step)
                      : kl_gpu_graph_shape(&packing, test_random_between(&seed, rows, ROWS));
        const size_t capacity = kl_gpu_input_capacity(&packing, &limits);
        void *block = test_allocate(capacity, 1);
        assert_true(kl_gpu_pack_inputs(block, &packing, shape, &step) <= capacity);
        const kl_gpu_step packed = kl_gpu_locate_inputs(block, shape);
        check_spans(&packed, &step, &packing);
        free(block);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_failed_allocation_is_an_error_without_a_leak),
        cmocka_unit_test(test_a_card_says_what_it_cannot_run),
        cmocka_unit_test(test_queued_steps_keep_their_inputs),
        cmocka_unit_test(test_the_places_of_a_large_step_fit_its_grids),
        cmocka_unit_test(test_codes_fill_their_words_exactly),
        cmocka_unit_test(test_every_size_gets_a_tiling_that_can_launch),
        cmocka_unit_test(test_a_tile_holds_an_experts_groups),
        cmocka_unit_test(test_spans_cover_each_split_once),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
