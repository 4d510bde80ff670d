/* The scheduler, page pool and prefix cache, on a pretend model whose "keys" are a digest of all
 * the tokens so far. Reading a page that holds anything else fails the test. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "engine/scheduler.h"
#include "support/testing.h"

enum { MAX_LENGTH = 96, MAX_SLOTS = 4096 };

typedef struct subject {
    kl_sequence sequence;
    int32_t tokens[MAX_LENGTH], pages[MAX_LENGTH];
    int32_t rows_computed, first_step, last_step;
    bool done;
} subject;

typedef struct simulation {
    kl_scheduler scheduler;
    uint64_t slots[MAX_SLOTS];
    int32_t steps;
} simulation;

static simulation *start(kl_scheduler_limits limits) {
    simulation *world = test_allocate(1, sizeof *world);
    assert_true(limits.page_count * limits.page_size <= MAX_SLOTS);
    keel_error error;
    assert_ok(kl_scheduler_init(&world->scheduler, &limits, &error));
    return world;
}

/* Pages of four tokens, with the cache on. */
static simulation *start_with(int32_t seats, int32_t rows, int32_t page_count) {
    return start((kl_scheduler_limits){seats, rows, 5, 4, page_count, true, 0, 0});
}

static void stop(simulation *world) {
    assert_int_equal(world->scheduler.pool.held_count, 0);
    kl_scheduler_free(&world->scheduler);
    free(world);
}

/* Prompts of one `theme` are prefixes of each other. */
static void prepare(subject *who, int32_t theme, int32_t length, int32_t new_tokens) {
    *who = (subject){.sequence = {.tokens = who->tokens,
                                  .pages = who->pages,
                                  .length = length,
                                  .max_length = length + new_tokens,
                                  .next_wanted = length - 1}};
    for (int32_t i = 0; i < length; i++) who->tokens[i] = 1000 * theme + i;
}

static void add(simulation *world, subject *who, int32_t theme, int32_t length,
                int32_t new_tokens) {
    prepare(who, theme, length, new_tokens);
    kl_scheduler_add(&world->scheduler, &who->sequence);
}

static void end(simulation *world, subject *who, bool tainted) {
    kl_scheduler_remove(&world->scheduler, &who->sequence, tainted);
    who->done = true;
}

/* Checks the slots before the chunk or, if `writes`, fills its own. */
static void touch_slots(simulation *world, const kl_chunk *chunk, bool writes) {
    const kl_sequence *sequence = chunk->sequence;
    const int32_t page_size = world->scheduler.limits.page_size;
    uint64_t digest = sequence->salt ? (uint64_t)sequence->salt->text[0] : 0;
    for (int32_t i = 0; i < sequence->computed + chunk->row_count; i++) {
        digest += (uint64_t)sequence->tokens[i];
        digest = test_random(&digest);
        const int32_t page = sequence->pages[i / page_size];
        uint64_t *slot = &world->slots[page * page_size + i % page_size];
        if (i < sequence->computed) {
            assert_int_equal(*slot, digest);
        } else if (writes) {
            assert_int_equal(kl_page_pool_holders(&world->scheduler.pool, page), 1);
            assert_false(kl_prefix_cache_has(&world->scheduler.cache, page));
            *slot = digest;
        }
    }
}

static void deliver(simulation *world, const kl_chunk *chunk) {
    subject *who = (subject *)chunk->sequence;
    kl_sequence *sequence = &who->sequence;
    assert_true(sequence->computed <= sequence->next_wanted);
    if (!who->first_step) who->first_step = world->steps;
    who->last_step = world->steps;
    who->rows_computed += chunk->row_count;
    kl_scheduler_commit(&world->scheduler, chunk);
    sequence->next_wanted = KL_MAX(sequence->next_wanted, sequence->computed);
    if (sequence->computed < sequence->length) return;
    if (sequence->length < sequence->max_length) {
        who->tokens[sequence->length] = who->tokens[sequence->length - 1] + 1;
        sequence->length++;
    }
    if (sequence->length == sequence->max_length) end(world, who, false);
}

static void expect_within_limits(const kl_scheduler *scheduler) {
    int32_t rows = 0, rationed_rows = 0;
    for (int32_t i = 0; i < scheduler->chunk_count; i++) {
        const kl_chunk *chunk = &scheduler->chunks[i];
        const kl_sequence *sequence = chunk->sequence;
        rows += chunk->row_count;
        if (sequence->rationed && sequence->next_wanted < sequence->length - 1) {
            rationed_rows += chunk->row_count;
        }
    }
    assert_in_range(rows, 0, scheduler->limits.max_rows);
    assert_in_range(rationed_rows, 0, scheduler->limits.max_rationed_rows);
    assert_int_equal(scheduler->chunk_count, scheduler->running_count);
    assert_true(rows > 0 || scheduler->waiting_count == 0);
}

/* Every chunk reads before any writes, so none can lean on a page that this step fills. */
static bool step(simulation *world) {
    kl_scheduler *scheduler = &world->scheduler;
    kl_scheduler_plan(scheduler);
    expect_within_limits(scheduler);
    const int32_t count = scheduler->chunk_count;
    world->steps += count > 0;
    for (int32_t i = 0; i < count; i++) touch_slots(world, &scheduler->chunks[i], false);
    for (int32_t i = 0; i < count; i++) touch_slots(world, &scheduler->chunks[i], true);
    for (int32_t i = 0; i < count; i++) deliver(world, &scheduler->chunks[i]);
    const char *fault = kl_scheduler_audit(scheduler);
    if (fault) fail_msg("an invariant does not hold: %s", fault);
    return count > 0;
}

static void drain(simulation *world) {
    while (step(world)) assert_true(world->steps < 100000);
}

/* The rows that a lone prompt needs, given what is cached. */
static int32_t cost_of(simulation *world, int32_t theme, int32_t length) {
    subject who;
    add(world, &who, theme, length, 1);
    drain(world);
    return who.rows_computed;
}

static void test_decodes_go_first_and_a_prefill_gets_the_rest(void **state) {
    (void)state;
    simulation *world = start_with(4, 8, 64);
    subject streams[2], late;
    for (int32_t i = 0; i < 2; i++) add(world, &streams[i], i, 2, 20);
    step(world);
    add(world, &late, 2, 30, 1);
    for (int32_t i = 1; i <= 5; i++) {
        step(world);
        assert_int_equal(streams[0].rows_computed, 2 + i);
        assert_int_equal(streams[1].rows_computed, 2 + i);
        assert_int_equal(late.rows_computed, 6 * i);
    }
    assert_true(late.done);
    drain(world);
    stop(world);
}

static void test_deep_chunks_shrink_only_beside_others(void **state) {
    (void)state;
    simulation *world = start((kl_scheduler_limits){4, 13, 5, 4, 64, true, 20, 0});
    subject stream, late;
    add(world, &stream, 0, 1, 7);
    step(world);
    add(world, &late, 1, 90, 1);
    const int32_t expected[] = {12, 20, 26, 32, 37, 42, 55, 68}; /* the stream ends after six */
    for (size_t i = 0; i < KL_COUNT(expected); i++) {
        step(world);
        assert_int_equal(late.rows_computed, expected[i]);
    }
    drain(world);
    stop(world);
}

static void test_the_last_row_is_computed_even_if_cached(void **state) {
    (void)state;
    simulation *world = start_with(1, 64, 64);
    assert_int_equal(cost_of(world, 0, 16), 16);
    assert_int_equal(cost_of(world, 0, 16), 4);
    assert_int_equal(cost_of(world, 0, 17), 1);
    assert_int_equal(cost_of(world, 0, 15), 3);
    assert_int_equal(world->scheduler.pool.idle_count, 4); /* and no copies are kept */
    stop(world);
}

static void test_eviction_takes_the_oldest_tail_first(void **state) {
    (void)state;
    simulation *world = start_with(1, 64, 9);
    cost_of(world, 0, 13); /* each leaves three full pages */
    cost_of(world, 1, 13);
    cost_of(world, 2, 13); /* needs four, and three are free */
    assert_int_equal(cost_of(world, 1, 13), 1);
    assert_int_equal(cost_of(world, 0, 13), 5);
    stop(world);
}

static void test_touched_pages_go_before_fresh_ones(void **state) {
    (void)state;
    simulation *world = start((kl_scheduler_limits){1, 64, 5, 4, 100, false, 0, 0});
    for (int32_t theme = 0; theme < 20; theme++)
        assert_int_equal(cost_of(world, theme / 2, 12), 12);
    assert_int_equal(world->scheduler.pool.touched, 3);
    stop(world);
}

static void test_equal_prompts_that_arrive_together_are_computed_once(void **state) {
    (void)state;
    for (int32_t rows = 7; rows < 300; rows *= 6) {
        simulation *world = start_with(12, rows, 200);
        subject group[12];
        for (int32_t i = 0; i < 12; i++) add(world, &group[i], i / 4, 41, 1);
        drain(world);
        for (int32_t i = 0; i < 12; i++) assert_int_equal(group[i].rows_computed, i % 4 ? 1 : 41);
        if (rows > 3 * 41) assert_int_equal(world->steps, 2); /* no group holds up the next */
        stop(world);
    }
}

static void test_the_newest_is_preempted_and_resumes_first(void **state) {
    (void)state;
    simulation *world = start_with(2, 64, 8);
    subject oldest, newest, queued;
    add(world, &oldest, 0, 4, 24);
    add(world, &newest, 1, 4, 24);
    add(world, &queued, 2, 2, 1);
    drain(world);
    assert_int_equal(world->scheduler.preemptions, 1);
    assert_int_equal(oldest.rows_computed, 27);
    assert_int_equal(oldest.last_step, 24);
    assert_int_equal(newest.rows_computed, 27 + 12); /* one of its four pages stayed cached */
    assert_int_equal(queued.first_step, 25);
    stop(world);
}

static void test_a_long_prompt_is_not_overtaken_by_short_ones(void **state) {
    (void)state;
    simulation *world = start_with(4, 64, 16);
    subject first, large, small[50];
    add(world, &first, 0, 3, 10);
    add(world, &large, 1, 63, 1);
    for (int32_t i = 0; i < 50; i++) {
        add(world, &small[i], 2 + i, 2, 3);
        step(world);
    }
    assert_int_equal(large.first_step, first.last_step + 1);
    drain(world);
    stop(world);
}

static void test_tainted_pages_leave_the_cache(void **state) {
    (void)state;
    simulation *world = start_with(1, 8, 16);
    subject failing;
    add(world, &failing, 0, 20, 1);
    step(world);
    end(world, &failing, true);
    assert_int_equal(world->scheduler.pool.idle_count, 0);
    assert_int_equal(cost_of(world, 0, 20), 20);
    stop(world);
}

static void test_the_audit_notices_damage(void **state) {
    (void)state;
    simulation *world = start_with(1, 64, 16);
    subject who;
    add(world, &who, 0, 10, 5);
    step(world);
    kl_scheduler *scheduler = &world->scheduler;
    int32_t *const targets[] = {&scheduler->pool.pages[0].holders, &scheduler->pool.idle_count,
                                &scheduler->waiting_count, &who.tokens[1], &who.pages[1]};
    for (size_t i = 0; i < KL_COUNT(targets); i++) {
        ++*targets[i];
        assert_non_null(kl_scheduler_audit(scheduler));
        --*targets[i];
    }
    drain(world);
    stop(world);
}

static void add_at_random(simulation *world, subject *who, kl_salt *salt, uint64_t *random) {
    const int32_t length = test_random_between(random, 1, MAX_LENGTH / 2);
    prepare(who, test_random_between(random, 0, 2), length,
            test_random_between(random, 0, MAX_LENGTH / 2));
    if (test_random(random) % 4 == 0) who->tokens[test_random_between(random, 0, length - 1)] = 7;
    if (test_random(random) % 4 == 0) who->sequence.next_wanted = 0;
    if (test_random(random) % 4 == 0) who->sequence.salt = salt;
    who->sequence.rationed = test_random(random) % 2;
    kl_scheduler_add(&world->scheduler, &who->sequence);
}

static void test_random_traffic_keeps_every_invariant_and_ends(void **state) {
    (void)state;
    enum { COUNT = 30 };
    kl_salt *salt = kl_salt_create("s");
    uint64_t preemptions = 0;
    for (uint64_t seed = 0; seed < 200; seed++) {
        uint64_t random = seed;
        kl_scheduler_limits limits = {.caches_prefixes = seed % 5 != 0};
        limits.max_sequences = test_random_between(&random, 1, 12);
        limits.max_rows = test_random_between(&random, 1, 60);
        limits.max_rationed_rows = test_random_between(&random, 1, 8);
        limits.page_size = test_random_between(&random, 1, 17);
        const int32_t pool_tokens = test_random_between(&random, MAX_LENGTH, 3 * MAX_LENGTH);
        limits.page_count = KL_CEIL_DIV(pool_tokens, limits.page_size);
        limits.costly_depth = seed % 2 ? test_random_between(&random, 1, MAX_LENGTH) : 0;
        simulation *world = start(limits);
        subject subjects[COUNT];
        for (int32_t added = 0; added < COUNT; added++) {
            add_at_random(world, &subjects[added], salt, &random);
            while (test_random(&random) % 3) step(world);
            subject *victim = &subjects[test_random_between(&random, 0, added)];
            if (test_random(&random) % 4 == 0 && !victim->done) end(world, victim, seed % 2);
        }
        drain(world);
        for (int32_t i = 0; i < COUNT; i++) assert_true(subjects[i].done);
        preemptions += world->scheduler.preemptions;
        stop(world);
    }
    assert_true(preemptions > 100);
    assert_int_equal(atomic_load(&salt->owners), 1);
    kl_salt_release(salt);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_decodes_go_first_and_a_prefill_gets_the_rest),
        cmocka_unit_test(test_deep_chunks_shrink_only_beside_others),
        cmocka_unit_test(test_the_last_row_is_computed_even_if_cached),
        cmocka_unit_test(test_eviction_takes_the_oldest_tail_first),
        cmocka_unit_test(test_touched_pages_go_before_fresh_ones),
        cmocka_unit_test(test_equal_prompts_that_arrive_together_are_computed_once),
        cmocka_unit_test(test_the_newest_is_preempted_and_resumes_first),
        cmocka_unit_test(test_a_long_prompt_is_not_overtaken_by_short_ones),
        cmocka_unit_test(test_tainted_pages_leave_the_cache),
        cmocka_unit_test(test_the_audit_notices_damage),
        cmocka_unit_test(test_random_traffic_keeps_every_invariant_and_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
