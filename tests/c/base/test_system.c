/* The probes, on made-up /proc and /sys trees. */
#include <ftw.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/system.h"
#include "support/testing.h"

static int make_root(void **state) {
    kl_path *root = test_allocate(1, sizeof *root);
    *root = kl_path_join(P_tmpdir, "keel-system-XXXXXX");
    *state = root->text;
    return !mkdtemp(root->text);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static int remove_root(void **state) {
    const int result = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void put(const char *root, const char *name, const char *text) {
    kl_path path = kl_path_join(root, name);
    for (char *slash = path.text + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path.text, 0700);
    }
    FILE *file = fopen(path.text, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

/* ---- CPUs ---- */

/* Skips the test where a limit of one CPU would prove nothing. */
static cpu_set_t several_cpus(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < 2) skip();
    return allowed;
}

static void assert_cpus(const char *root, int32_t logical, int32_t physical) {
    const kl_cpu_counts counts = kl_probe_cpus(root);
    assert_int_equal(counts.logical, logical);
    assert_int_equal(counts.physical, physical);
}

static void cpus_follow_the_affinity_mask(void **state) {
    const cpu_set_t all = several_cpus();
    assert_cpus(*state, CPU_COUNT(&all), CPU_COUNT(&all));
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_cpus(*state, 1, 1);
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
}

static void hardware_threads_of_a_core_count_once(void **state) {
    const cpu_set_t all = several_cpus();
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%zu/topology/thread_siblings_list",
                 cpu);
        if (CPU_ISSET(cpu, &all)) put(*state, name, "0-1023\n");
    }
    assert_cpus(*state, CPU_COUNT(&all), 1);
}

static void a_version_2_quota_binds_from_any_ancestor(void **state) {
    const cpu_set_t all = several_cpus();
    put(*state, "proc/self/cgroup", "0::/pods/web\n");
    put(*state, "sys/fs/cgroup/pods/web/cpu.max", "max 100000\n");
    assert_cpus(*state, CPU_COUNT(&all), CPU_COUNT(&all));
    put(*state, "sys/fs/cgroup/pods/cpu.max", "150000 100000\n");
    assert_cpus(*state, 2, 2);
    put(*state, "sys/fs/cgroup/cpu.max", "5000 100000\n");
    assert_cpus(*state, 1, 1);
}

static void a_version_1_quota_is_found_at_a_containers_mount(void **state) {
    const cpu_set_t all = several_cpus();
    put(*state, "proc/self/cgroup", "5:cpuset:/other\n4:cpuacct,cpu:/docker/abc\n0::/\n");
    put(*state, "sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "1\n");
    put(*state, "sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "1\n");
    put(*state, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "50000\n");
    put(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    assert_cpus(*state, CPU_COUNT(&all), CPU_COUNT(&all));
    put(*state, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
    assert_cpus(*state, 1, 1);
}

/* ---- Memory ---- */

static void memory_is_what_the_machine_has_available(void **state) {
    put(*state, "proc/meminfo", "MemTotal:   9000 kB\nMemFree:   10 kB\nMemAvailable:   4000 kB\n");
    put(*state, "proc/self/cgroup", "not a line of this file\n");
    assert_int_equal(kl_probe_memory(*state), 4000 * 1024);
}

static void a_version_2_memory_limit_counts_file_cache_as_free(void **state) {
    put(*state, "proc/self/cgroup", "0::/a/b\n");
    put(*state, "sys/fs/cgroup/a/b/memory.max", "max\n");
    put(*state, "sys/fs/cgroup/a/memory.max", "10000\n");
    put(*state, "sys/fs/cgroup/a/memory.current", "7000\n");
    put(*state, "sys/fs/cgroup/a/memory.stat", "file 9\ninactive_file 200\nactive_file 30\n");
    assert_int_equal(kl_probe_memory(*state), 3230);
    put(*state, "sys/fs/cgroup/a/memory.high", "5000\n");
    assert_int_equal(kl_probe_memory(*state), 0);
}

static void a_version_1_memory_limit_counts_file_cache_as_free(void **state) {
    put(*state, "proc/self/cgroup", "4:memory:/job\n");
    put(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    put(*state, "sys/fs/cgroup/memory/job/memory.limit_in_bytes", "10000\n");
    put(*state, "sys/fs/cgroup/memory/job/memory.usage_in_bytes", "7000\n");
    put(*state, "sys/fs/cgroup/memory/job/memory.stat",
        "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 30\n");
    assert_int_equal(kl_probe_memory(*state), 3230);
}

/* The limit is far above what even a sanitizer maps. */
static void an_address_space_limit_counts_what_is_mapped(void **state) {
    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_AS, &before), 0);
    if (before.rlim_cur != RLIM_INFINITY) skip();
    put(*state, "proc/self/status", "VmPeak:\t 1 kB\nVmSize:\t 1125899906842621 kB\n");
    assert_int_equal(setrlimit(RLIMIT_AS, &(struct rlimit){(rlim_t)1 << 60, before.rlim_max}), 0);
    const size_t available = kl_probe_memory(*state);
    assert_int_equal(setrlimit(RLIMIT_AS, &before), 0);
    assert_int_equal(available, 3 * 1024);
}

#define WITH_ROOT(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_ROOT(cpus_follow_the_affinity_mask),
        WITH_ROOT(hardware_threads_of_a_core_count_once),
        WITH_ROOT(a_version_2_quota_binds_from_any_ancestor),
        WITH_ROOT(a_version_1_quota_is_found_at_a_containers_mount),
        WITH_ROOT(memory_is_what_the_machine_has_available),
        WITH_ROOT(a_version_2_memory_limit_counts_file_cache_as_free),
        WITH_ROOT(a_version_1_memory_limit_counts_file_cache_as_free),
        WITH_ROOT(an_address_space_limit_counts_what_is_mapped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
