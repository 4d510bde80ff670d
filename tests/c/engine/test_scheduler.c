/* The scheduler, page pool and prefix cache, on a pretend model whose "keys" are a digest of all
 * the tokens so far, as is its recurrent state. Reading a page or a state that holds anything else
 * fails the test. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "engine/scheduler.h"
#include "support/testing.h"

enum { MAX_LENGTH = 96, MAX_SLOTS = 4096, MAX_STATES = 64 };

typedef struct subject {
    kl_sequence sequence;
    int32_t tokens[MAX_LENGTH], pages[MAX_LENGTH], marks[3];
    int32_t rows_computed, first_step, last_step;
    bool done;
} subject;

typedef struct simulation {
    kl_scheduler scheduler;
    uint64_t slots[MAX_SLOTS], states[MAX_STATES];
    int32_t steps, steps_ahead;
    bool plans_ahead, has_open_step;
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

static simulation *start_recurrent(int32_t seats, int32_t rows, int32_t state_count) {
    return start((kl_scheduler_limits){seats, rows, 5, 4, 200, true, 0, state_count});
}

static void stop(simulation *world) {
    assert_int_equal(world->scheduler.pool.held_count, 0);
    assert_int_equal(world->scheduler.states.slots.held_count, 0);
    kl_scheduler_free(&world->scheduler);
    free(world);
}

/* Prompts of one `theme` are prefixes of each other. */
static void prepare(subject *who, int32_t theme, int32_t length, int32_t new_tokens) {
    *who = (subject){.sequence = {.tokens = who->tokens,
                                  .pages = who->pages,
                                  .length = length,
                                  .max_length = length + new_tokens,
                                  .next_wanted = length - 1,
                                  .marks = who->marks,
                                  .mark_count = KL_COUNT(who->marks)},
                     .marks = {length - 1}};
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

/* The pretend model always draws the token after the last. */
static int32_t token_at(const kl_sequence *sequence, int32_t position) {
    assert_in_range(position, 0, KL_MIN(sequence->length, sequence->max_length - 1));
    return position < sequence->length ? sequence->tokens[position]
                                       : sequence->tokens[position - 1] + 1;
}

/* Checks the slots and the state before the chunk and, if `writes`, fills its own. */
static void touch_slots(simulation *world, const kl_chunk *chunk, bool writes) {
    const kl_scheduler *scheduler = &world->scheduler;
    const kl_sequence *sequence = chunk->sequence;
    const int32_t page_size = scheduler->limits.page_size;
    const bool has_states = scheduler->limits.state_count > 0;
    uint64_t digest = sequence->salt ? (uint64_t)sequence->salt->text[0] : 0;
    for (int32_t i = 0; i < chunk->first_position + chunk->row_count; i++) {
        if (has_states && i > 0 && i == chunk->first_position) {
            assert_int_equal(world->states[chunk->state_source], digest);
        }
        digest += (uint64_t)token_at(sequence, i);
        digest = test_random(&digest);
        const int32_t page = sequence->pages[i / page_size];
        uint64_t *slot = &world->slots[page * page_size + i % page_size];
        if (i < chunk->first_position) {
            assert_int_equal(*slot, digest);
        } else if (writes) {
            assert_int_equal(kl_page_pool_holders(&scheduler->pool, page), 1);
            assert_false(kl_prefix_cache_has(&scheduler->cache, page));
            *slot = digest;
        }
    }
    if (has_states && writes) world->states[chunk->state_destination] = digest;
}

static void expect_own_destinations(const kl_scheduler *scheduler) {
    const kl_chunk *chunks = scheduler->chunks, *end = chunks + scheduler->chunk_count;
    for (const kl_chunk *writer = chunks; writer < end; writer++) {
        for (const kl_chunk *other = chunks; other < end; other++) {
            if (other == writer) continue;
            assert_int_not_equal(other->state_source, writer->state_destination);
            assert_int_not_equal(other->state_destination, writer->state_destination);
        }
    }
}

static void deliver(simulation *world, kl_chunk *chunk) {
    subject *who = (subject *)chunk->sequence;
    if (!who) return;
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
}

/* A sequence has no row only while it is paused or its last token is being drawn. */
static void expect_rows_for_all(const kl_scheduler *scheduler) {
    int32_t served = 0;
    const kl_sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (served < scheduler->chunk_count && scheduler->chunks[served].sequence == sequence) {
            assert_false(sequence->paused);
            served++;
        } else if (!sequence->paused) {
            assert_int_equal(sequence->planned, sequence->max_length - 1);
        }
    }
    assert_int_equal(served, scheduler->chunk_count);
    sequence = TAILQ_FIRST(&scheduler->waiting);
    assert_true(scheduler->running_count || !sequence || sequence->paused);
}

static void deliver_all(simulation *world, kl_chunk *chunks, int32_t count) {
    for (int32_t i = 0; i < count; i++) deliver(world, &chunks[i]);
    world->has_open_step = false;
}

/* Every chunk reads before any writes, so none can lean on a page that this step fills. */
static bool step(simulation *world) {
    kl_scheduler *scheduler = &world->scheduler;
    const bool ahead = world->has_open_step && kl_scheduler_can_plan_ahead(scheduler);
    if (world->has_open_step && !ahead)
        deliver_all(world, scheduler->chunks, scheduler->chunk_count);
    kl_scheduler_plan(scheduler);
    expect_within_limits(scheduler);
    expect_rows_for_all(scheduler);
    if (scheduler->limits.state_count) expect_own_destinations(scheduler);
    const int32_t count = scheduler->chunk_count;
    world->steps += count > 0;
    for (int32_t i = 0; i < count; i++) touch_slots(world, &scheduler->chunks[i], false);
    for (int32_t i = 0; i < count; i++) touch_slots(world, &scheduler->chunks[i], true);
    world->steps_ahead += ahead;
    if (ahead) deliver_all(world, scheduler->earlier_chunks, scheduler->earlier_chunk_count);
    world->has_open_step = count > 0;
    if (!world->plans_ahead) deliver_all(world, scheduler->chunks, count);
    const char *fault = kl_scheduler_audit(scheduler);
    if (fault) fail_msg("an invariant does not hold: %s", fault);
    return count > 0 || ahead;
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

/* ---- Recurrent state ---- */

static void test_a_snapshot_costs_all_the_prompts_of_a_step_one_more(void **state) {
    (void)state;
    simulation *world = start_recurrent(8, 256, 24);
    subject group[8];
    for (int32_t i = 0; i < 8; i++) add(world, &group[i], i, 30, 1);
    drain(world);
    assert_int_equal(world->steps, 2);
    for (int32_t i = 0; i < 8; i++) assert_int_equal(cost_of(world, i, 30), 2);
    assert_int_equal(world->steps, 2 + 8);
    stop(world);
}

static void test_a_hit_needs_a_snapshot_and_a_fork_gets_one(void **state) {
    (void)state;
    simulation *world = start_recurrent(1, 256, 8);
    cost_of(world, 0, 90);
    assert_int_equal(cost_of(world, 0, 50), 50); /* its pages are there, but no state */
    cost_of(world, 1, 90);
    const int32_t expected[] = {81, 9};
    for (int32_t i = 0; i < 2; i++) {
        subject forked;
        prepare(&forked, 1, 81, 1);
        forked.tokens[75] = -1 - i;
        kl_scheduler_add(&world->scheduler, &forked.sequence);
        drain(world);
        assert_int_equal(forked.rows_computed, expected[i]);
    }
    stop(world);
}

static void test_a_snapshot_goes_with_its_page(void **state) {
    (void)state;
    simulation *world = start((kl_scheduler_limits){1, 64, 5, 4, 6, true, 0, 8});
    cost_of(world, 0, 13);
    cost_of(world, 1, 13); /* takes the last of the first prompt's three pages */
    assert_int_equal(world->scheduler.states.snapshot_count, 1);
    assert_int_equal(cost_of(world, 0, 13), 13);
    stop(world);
}

static void test_the_oldest_snapshot_goes_but_a_marked_one_is_renewed(void **state) {
    (void)state;
    simulation *world = start_recurrent(1, 256, 4);
    for (int32_t length = 21; length < MAX_LENGTH; length += 8) {
        subject turn;
        add(world, &turn, 0, length, 1);
        turn.marks[1] = 10;
        drain(world);
        assert_int_equal(turn.rows_computed, length == 21 ? 21 : 9);
    }
    assert_int_equal(cost_of(world, 0, 21), 21 - 8);
    stop(world);
}

static void test_a_reply_leaves_one_snapshot_at_its_last_page(void **state) {
    (void)state;
    simulation *world = start_recurrent(1, 64, 8);
    subject chat;
    add(world, &chat, 0, 6, 37);
    drain(world);
    assert_int_equal(world->scheduler.states.snapshot_count, 2);
    assert_int_equal(cost_of(world, 0, 50), 50 - 40);
    stop(world);
}

static void test_choices_share_a_snapshot_even_with_no_slot_to_spare(void **state) {
    (void)state;
    for (int32_t slots = 4; slots <= 12; slots += 8) {
        simulation *world = start_recurrent(4, 256, slots);
        subject group[4];
        for (int32_t i = 0; i < 4; i++) add(world, &group[i], 0, 42, 9);
        drain(world);
        for (int32_t i = 0; i < 4; i++) assert_int_equal(group[i].rows_computed, 8 + (i ? 2 : 42));
        stop(world);
    }
}

static void test_a_step_that_ran_past_a_stop_leaves_nothing(void **state) {
    (void)state;
    simulation *world = start_recurrent(1, 64, 8);
    world->plans_ahead = true;
    subject who;
    add(world, &who, 0, 2, 50);
    while (who.sequence.planned < 8) step(world);
    assert_int_equal(who.sequence.computed, 7);
    end(world, &who, false);
    drain(world);
    assert_int_equal(world->scheduler.pool.idle_count, 1);
    assert_int_equal(cost_of(world, 0, 9), 9 - 4);
    stop(world);
}

/* ---- Random traffic ---- */

/* Only one that is about to draw a token is ever paused. */
static void pause_for_some_steps(simulation *world, subject *who, uint64_t *random) {
    kl_sequence *sequence = &who->sequence;
    if (!sequence->running || sequence->planned != sequence->length - 1) return;
    if (sequence->computed != sequence->planned || sequence->next_wanted != sequence->planned)
        return;
    sequence->paused = true;
    while (test_random(random) % 4) step(world);
    sequence->paused = false;
}

static void add_at_random(simulation *world, subject *who, kl_salt *salt, uint64_t *random) {
    const int32_t length = test_random_between(random, 1, MAX_LENGTH / 2);
    prepare(who, test_random_between(random, 0, 2), length,
            test_random_between(random, 0, MAX_LENGTH / 2));
    if (test_random(random) % 4 == 0) who->tokens[test_random_between(random, 0, length - 1)] = 7;
    if (test_random(random) % 4 == 0) who->sequence.next_wanted = 0;
    if (test_random(random) % 4 == 0) who->sequence.salt = salt;
    for (size_t i = 1; i < KL_COUNT(who->marks); i++)
        who->marks[i] = test_random_between(random, 0, length - 1);
    who->sequence.rationed = test_random(random) % 2;
    kl_scheduler_add(&world->scheduler, &who->sequence);
}

static void test_random_traffic_keeps_every_invariant_and_ends(void **state) {
    (void)state;
    enum { COUNT = 30 };
    kl_salt *salt = kl_salt_create("s");
    uint64_t preemptions = 0;
    int32_t steps_ahead = 0;
    for (uint64_t seed = 0; seed < 400; seed++) {
        uint64_t random = seed;
        kl_scheduler_limits limits = {.caches_prefixes = seed % 5 != 0};
        limits.max_sequences = test_random_between(&random, 1, 12);
        limits.max_rows = test_random_between(&random, 1, 60);
        limits.max_rationed_rows = test_random_between(&random, 1, 8);
        limits.page_size = test_random_between(&random, 1, 17);
        const int32_t pool_tokens = test_random_between(&random, MAX_LENGTH, 3 * MAX_LENGTH);
        limits.page_count = KL_CEIL_DIV(pool_tokens, limits.page_size);
        limits.costly_depth = seed % 2 ? test_random_between(&random, 1, MAX_LENGTH) : 0;
        if (seed % 3)
            limits.state_count =
                limits.max_sequences + test_random_between(&random, 0, seed % 3 == 1 ? 2 : 40);
        simulation *world = start(limits);
        world->plans_ahead = seed % 4 < 2;
        subject subjects[COUNT];
        for (int32_t added = 0; added < COUNT; added++) {
            add_at_random(world, &subjects[added], salt, &random);
            while (test_random(&random) % 3) step(world);
            subject *victim = &subjects[test_random_between(&random, 0, added)];
            if (test_random(&random) % 4 == 0) pause_for_some_steps(world, victim, &random);
            if (test_random(&random) % 4 == 0 && !victim->done) end(world, victim, seed % 2);
        }
        drain(world);
        for (int32_t i = 0; i < COUNT; i++) assert_true(subjects[i].done);
        steps_ahead += world->steps_ahead;
        preemptions += world->scheduler.preemptions;
        stop(world);
    }
    assert_true(preemptions > 100);
    assert_true(steps_ahead > 1000);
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
        cmocka_unit_test(test_a_snapshot_costs_all_the_prompts_of_a_step_one_more),
        cmocka_unit_test(test_a_hit_needs_a_snapshot_and_a_fork_gets_one),
        cmocka_unit_test(test_a_snapshot_goes_with_its_page),
        cmocka_unit_test(test_the_oldest_snapshot_goes_but_a_marked_one_is_renewed),
        cmocka_unit_test(test_a_reply_leaves_one_snapshot_at_its_last_page),
        cmocka_unit_test(test_choices_share_a_snapshot_even_with_no_slot_to_spare),
        cmocka_unit_test(test_a_step_that_ran_past_a_stop_leaves_nothing),
        cmocka_unit_test(test_random_traffic_keeps_every_invariant_and_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
