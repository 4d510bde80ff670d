#include "text/grammar/stacks.h"

#include <assert.h>
#include <sys/mman.h>
#include <xxhash.h>

enum { DEEPEST_RECURSION = 4096, SORTING_STEPS = 4, KEY_BYTES = offsetof(kl_frame, below) };

static_assert(sizeof(kl_frame) == sizeof(kl_node *) + 4 * sizeof(uint32_t), "a frame has padding");

bool kl_stacks_enter(kl_stacks *stacks) {
    stacks->exhausted |= --stacks->steps_left < 0 || !stacks->depth_left;
    stacks->depth_left -= !stacks->exhausted;
    return !stacks->exhausted;
}

void kl_stacks_leave(kl_stacks *stacks) {
    stacks->depth_left++;
}

/* ---- Numbering sets ---- */

/* The slot that holds the set of these frames, or the empty one where it belongs. */
static kl_set *find_slot(kl_stacks *stacks, const kl_frame *frames, uint32_t count) {
    const size_t bytes = count * sizeof *frames;
    for (size_t hash = XXH3_64bits(frames, bytes);; hash++) {
        kl_set *slot = &stacks->slots[hash % KL_COUNT(stacks->slots)];
        if (!*slot) return slot;
        const kl_frame *known = kl_set_begin(stacks, *slot);
        if (known + count == kl_set_end(stacks, *slot) && memcmp(known, frames, bytes) == 0)
            return slot;
    }
}

/* `frames` are sorted and distinct. */
static kl_set number_of(kl_stacks *stacks, const kl_frame *frames, uint32_t count) {
    if (!count || stacks->exhausted) return KL_NO_STACKS;
    kl_set *slot = find_slot(stacks, frames, count);
    if (*slot) return *slot;
    const uint32_t start = stacks->starts[stacks->set_count];
    stacks->exhausted = stacks->set_count == KL_MAX_SETS || start + count > KL_MAX_FRAMES;
    if (stacks->exhausted) return KL_NO_STACKS;
    memcpy(stacks->frames + start, frames, count * sizeof *frames);
    *slot = (kl_set)stacks->set_count++;
    stacks->starts[stacks->set_count] = start + count;
    return *slot;
}

kl_set kl_stacks_single(kl_stacks *stacks, kl_frame frame) {
    return number_of(stacks, &frame, 1);
}

/* Mapped, so that the many pages that most replies never touch cost nothing. */
kl_stacks *kl_stacks_create(void) {
    kl_stacks *stacks =
        mmap(NULL, sizeof *stacks, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stacks == MAP_FAILED) return NULL;
    stacks->depth_left = DEEPEST_RECURSION;
    stacks->set_count = KL_TEXT_OVER;
    kl_stacks_single(stacks, (kl_frame){0});
    return stacks;
}

void kl_stacks_destroy(kl_stacks *stacks) {
    if (stacks) munmap(stacks, sizeof *stacks);
}

/* ---- Making a set ---- */

void kl_stacks_add(kl_stacks *stacks, kl_frame frame) {
    stacks->exhausted |= --stacks->steps_left < 0 || stacks->new_count == KL_MAX_NEW_FRAMES;
    if (!stacks->exhausted) stacks->new_frames[stacks->new_count++] = frame;
}

void kl_stacks_add_set(kl_stacks *stacks, kl_set set) {
    KL_FOR_EACH_FRAME (frame, stacks, set) kl_stacks_add(stacks, *frame);
}

static int compare_tops(const kl_frame *first, const kl_frame *second) {
    return memcmp(first, second, KEY_BYTES);
}

/* Shell's sort, since qsort may allocate. */
static void sort_frames(kl_frame *frames, uint32_t count) {
    uint32_t gap = 1;
    while (gap < count / 3) gap = 3 * gap + 1;
    for (; gap; gap /= 3) {
        for (uint32_t i = gap; i < count; i++) {
            const kl_frame frame = frames[i];
            uint32_t place = i;
            for (; place >= gap && compare_tops(&frames[place - gap], &frame) > 0; place -= gap)
                frames[place] = frames[place - gap];
            frames[place] = frame;
        }
    }
}

static kl_set close_from(kl_stacks *stacks, uint32_t first);

/* The union of what lies below these frames. */
static kl_set merge_below(kl_stacks *stacks, const kl_frame *frames, uint32_t count) {
    uint32_t same = 1;
    while (same < count && frames[same].below == frames[0].below) same++;
    if (same == count) return (kl_set)frames[0].below;
    if (!kl_stacks_enter(stacks)) return KL_NO_STACKS;
    const uint32_t first = stacks->new_count;
    for (uint32_t i = same - 1; i < count && !stacks->exhausted; i++) {
        kl_stacks_add_set(stacks, (kl_set)frames[i].below);
    }
    const kl_set merged = close_from(stacks, first);
    kl_stacks_leave(stacks);
    return merged;
}

/* Makes a set of the new frames from `first` on, and takes them off. */
static kl_set close_from(kl_stacks *stacks, uint32_t first) {
    kl_frame *frames = stacks->new_frames + first;
    const uint32_t count = stacks->exhausted ? 0 : stacks->new_count - first;
    sort_frames(frames, count);
    stacks->steps_left -= count > 8 ? SORTING_STEPS * (int32_t)count : 0;
    uint32_t kept = 0;
    for (uint32_t start = 0, end = 0; start < count; start = end) {
        while (++end < count && compare_tops(&frames[start], &frames[end]) == 0) continue;
        frames[start].below = merge_below(stacks, frames + start, end - start);
        frames[kept++] = frames[start];
    }
    stacks->new_count = first;
    return number_of(stacks, frames, kept);
}

kl_set kl_stacks_close(kl_stacks *stacks) {
    return close_from(stacks, 0);
}

/* ---- Making room. A set is newer than those below it, so one pass each way is enough. ---- */

bool kl_stacks_are_crowded(const kl_stacks *stacks) {
    const uint32_t sets = stacks->set_count, kept = stacks->kept_count;
    return stacks->exhausted || 2 * sets > KL_MAX_SETS + kept ||
           2 * stacks->starts[sets] > KL_MAX_FRAMES + stacks->starts[kept];
}

void kl_stacks_keep_only(kl_stacks *stacks, kl_set *kept, size_t count) {
    kl_set numbers[KL_MAX_SETS] = {[KL_TEXT_OVER] = true}; /* first a mark, then the new number */
    for (size_t i = 0; i < count; i++) numbers[kept[i]] = true;
    for (kl_set set = (kl_set)(stacks->set_count - 1); set > KL_TEXT_OVER; set--) {
        if (!numbers[set]) continue;
        KL_FOR_EACH_FRAME (frame, stacks, set) numbers[frame->below] = true;
    }
    numbers[KL_NO_STACKS] = KL_NO_STACKS;
    memset(stacks->slots, 0, sizeof stacks->slots);
    memset(stacks->remembered, 0, sizeof stacks->remembered);
    const uint32_t old_count = stacks->set_count;
    stacks->set_count = KL_TEXT_OVER;
    stacks->exhausted = false;
    for (uint32_t set = KL_TEXT_OVER, start = 0, end; set < old_count; set++, start = end) {
        end = stacks->starts[set + 1];
        if (!numbers[set]) continue;
        for (uint32_t i = start; i < end; i++) {
            stacks->new_frames[i - start] = stacks->frames[i];
            stacks->new_frames[i - start].below = numbers[stacks->frames[i].below];
        }
        numbers[set] = number_of(stacks, stacks->new_frames, end - start);
    }
    stacks->kept_count = stacks->set_count;
    for (size_t i = 0; i < count; i++) kept[i] = numbers[kept[i]];
}
