/* Cuts attention into tasks: a block of queries against all the keys of one KV head. When that
 * gives too few tasks, as with one long sequence in decode, each split is a task, and a second job
 * folds the parts in the same order. */
#include "backends/cpu/tuned.h"
#include "base/sizes.h"

typedef struct attention {
    const kl_tuned *tuned;
    const kl_op *op;
    const kl_attention_shape *shape;
    int32_t group;                 /* query heads to a KV head */
    int32_t splits, block_queries; /* the most of any block */
} attention;

/* One block for one KV head. */
typedef struct item {
    kl_query_block block;
    int32_t kv_head;
    int32_t length; /* of its last query */
} item;

static int32_t group_size(const kl_tuned *self) {
    return self->cpu->plan->attention.heads / self->cpu->plan->attention.kv_heads;
}

void kl_tuned_lay_out_attention(kl_tuned *self, kl_arena *arena) {
    const size_t most_blocks = (size_t)self->cpu->max_rows * (size_t)group_size(self);
    self->query_blocks = kl_arena_take(arena, most_blocks, sizeof *self->query_blocks);
    self->shared_parts = kl_arena_take(arena, KL_SHARED_PARTS, sizeof *self->shared_parts);
}

void kl_tuned_block_queries(kl_tuned *self, const kl_step *step) {
    const int32_t group = group_size(self), tile = self->kernels->tile_height;
    const int32_t all_queries = step->row_count * self->cpu->plan->attention.heads;
    const int32_t share = KL_CEIL_DIV(all_queries, KL_TASKS_PER_THREAD * self->cpu->threads);
    const int32_t most = KL_MIN(KL_BLOCK_QUERIES, KL_ROUND_UP(share, tile));
    self->query_block_count = 0;
    for (int32_t i = 0; i < step->segment_count; i++) {
        const kl_segment *segment = &step->segments[i];
        /* Later queries see more keys. They go first, so that the job ends on short tasks. */
        const int32_t first = segment->first_row * group;
        for (int32_t left = segment->row_count * group; left > 0; left -= most) {
            const int32_t count = KL_MIN(most, left);
            self->query_blocks[self->query_block_count++] =
                (kl_query_block){first + left - count, count};
        }
    }
}

void kl_tuned_cache_row(const kl_tuned *self, const kl_op *op, int32_t row) {
    const kl_cpu *cpu = self->cpu;
    const kl_profile_kernels *kernels = &cpu->kernels->profiles[cpu->numerics];
    const int32_t head_size = cpu->plan->attention.head_size, position = cpu->rows[row].position;
    const size_t page = (size_t)cpu->rows[row].pages[position / cpu->cache.page_size];
    const int32_t slot = position % cpu->cache.page_size;
    for (int32_t head = 0; head < cpu->plan->attention.kv_heads; head++) {
        uint16_t *keys =
            kl_cpu_head_keys(cpu, op->cache_layer, head) + page * cpu->cache.page_length;
        kernels->to_cache(keys + slot, (size_t)cpu->cache.page_size,
                          kl_tuned_row(self, op->inputs[1], row) + head * head_size, head_size);
        kernels->to_cache(keys + cpu->cache.part_length + slot * head_size, 1,
                          kl_tuned_row(self, op->inputs[2], row) + head * head_size, head_size);
    }
}

/* ---- One item ---- */

static int32_t length_of(const attention *job, int32_t query) {
    return job->tuned->cpu->rows[query / job->group].position + 1;
}

static item item_at(const attention *job, int32_t index) {
    const int32_t blocks = job->tuned->query_block_count;
    const kl_query_block block = job->tuned->query_blocks[index % blocks];
    return (item){block, index / blocks, length_of(job, block.first + block.count - 1)};
}

/* Where an item's i-th query has its head in a buffer. */
static float *head_in(const attention *job, int32_t buffer, const item *work, int32_t i) {
    const int32_t query = work->block.first + i;
    const int32_t head = work->kv_head * job->group + query % job->group;
    return kl_tuned_row(job->tuned, buffer, query / job->group) + head * job->shape->head_size;
}

static void gather_queries(kl_query *queries, const attention *job, const item *work) {
    for (int32_t i = 0; i < work->block.count; i++) {
        memcpy(queries[i].values, head_in(job, job->op->inputs[0], work, i),
               (size_t)job->shape->head_size * sizeof(float));
        queries[i].length = length_of(job, work->block.first + i);
    }
}

/* The first of an item's queries that sees the key at `position`. */
static int32_t first_to_see(const attention *job, const item *work, int32_t position) {
    const int32_t row = work->block.first / job->group;
    const int32_t blind_rows = position - job->tuned->cpu->rows[row].position;
    return blind_rows > 0 ? (row + blind_rows) * job->group - work->block.first : 0;
}

static void attend_split(kl_weighted_sum *parts, const kl_query *queries, const attention *job,
                         const item *work, int32_t start) {
    const kl_cpu *cpu = job->tuned->cpu;
    const uint16_t *keys = kl_cpu_head_keys(cpu, job->op->cache_layer, work->kv_head);
    const kl_head_cache cache = {keys, keys + cpu->cache.part_length,
                                 cpu->rows[work->block.first / job->group].pages,
                                 cpu->cache.page_size, cpu->cache.page_length};
    const int32_t first = first_to_see(job, work, start);
    cpu->kernels->profiles[cpu->numerics].attend_split(
        parts + first, queries + first, work->block.count - first, &cache, start, job->shape);
}

static void clear_totals(kl_weighted_sum *totals, const attention *job, const item *work) {
    for (int32_t i = 0; i < work->block.count; i++) {
        memset(totals[i].values, 0,
               KL_ROUND_UP((size_t)job->shape->head_size * sizeof(float), KL_CACHE_LINE));
        totals[i].weight = 0;
        totals[i].exponent = KL_NO_SCORE;
    }
}

static void fold_split(kl_weighted_sum *totals, const kl_weighted_sum *parts, const attention *job,
                       const item *work, int32_t start) {
    for (int32_t i = first_to_see(job, work, start); i < work->block.count; i++) {
        job->tuned->kernels->fold_split(&totals[i], &parts[i], job->shape->head_size);
    }
}

static void write_averages(const kl_weighted_sum *totals, const attention *job, const item *work) {
    for (int32_t i = 0; i < work->block.count; i++) {
        float *out = head_in(job, job->op->output, work, i);
        const float inverse = 1.0F / totals[i].weight;
        for (int32_t d = 0; d < job->shape->head_size; d++) out[d] = totals[i].values[d] * inverse;
    }
}

/* ---- Tasks ---- */

static void attend_whole(void *argument, int32_t task, int32_t thread) {
    const attention *job = argument;
    kl_attention_scratch *scratch = &job->tuned->workspaces[thread].attention;
    const item work = item_at(job, task);
    gather_queries(scratch->queries, job, &work);
    clear_totals(scratch->totals, job, &work);
    for (int32_t start = 0; start < work.length; start += KL_SPLIT_KEYS) {
        attend_split(scratch->parts, scratch->queries, job, &work, start);
        fold_split(scratch->totals, scratch->parts, job, &work, start);
    }
    write_averages(scratch->totals, job, &work);
}

/* The shared parts are [items][splits][block_queries]. */
static void attend_shared_split(void *argument, int32_t task, int32_t thread) {
    const attention *job = argument;
    kl_query *queries = job->tuned->workspaces[thread].attention.queries;
    const item work = item_at(job, task / job->splits);
    const int32_t start = task % job->splits * KL_SPLIT_KEYS;
    if (start >= work.length) return;
    gather_queries(queries, job, &work);
    attend_split(job->tuned->shared_parts + task * job->block_queries, queries, job, &work, start);
}

static void fold_shared_splits(void *argument, int32_t task, int32_t thread) {
    const attention *job = argument;
    kl_weighted_sum *totals = job->tuned->workspaces[thread].attention.totals;
    const kl_weighted_sum *parts =
        job->tuned->shared_parts + task * job->splits * job->block_queries;
    const item work = item_at(job, task);
    clear_totals(totals, job, &work);
    for (int32_t start = 0; start < work.length; start += KL_SPLIT_KEYS) {
        fold_split(totals, parts, job, &work, start);
        parts += job->block_queries;
    }
    write_averages(totals, job, &work);
}

void kl_tuned_attend(const kl_tuned *self, const kl_op *op) {
    const kl_cpu *cpu = self->cpu;
    attention job = {
        .tuned = self, .op = op, .shape = &cpu->plan->attention, .group = group_size(self)};
    for (int32_t i = 0; i < self->query_block_count; i++) {
        const item work = item_at(&job, i);
        job.splits = KL_MAX(job.splits, KL_CEIL_DIV(work.length, KL_SPLIT_KEYS));
        job.block_queries = KL_MAX(job.block_queries, work.block.count);
    }
    const int32_t items = self->query_block_count * job.shape->kv_heads;
    const bool too_few = cpu->threads > 1 && items < KL_TASKS_PER_THREAD * cpu->threads;
    const bool parts_fit = (int64_t)items * job.splits * job.block_queries <= KL_SHARED_PARTS;
    if (too_few && job.splits > 1 && parts_fit) {
        kl_pool_run(cpu->pool, attend_shared_split, &job, items * job.splits);
        kl_pool_run(cpu->pool, fold_shared_splits, &job, items);
    } else {
        kl_pool_run(cpu->pool, attend_whole, &job, items);
    }
}
