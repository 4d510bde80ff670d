#include "base/system.h"

#include <ctype.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/file.h"
#include "base/sizes.h"

#define UNLIMITED UINT64_MAX

enum { KIBIBYTE = 1024, MAX_CPUS = 8192 };

/* Finds the first line of a file that starts with `key`, and gives the text after the key. */
static bool read_line(const char *folder, const char *name, const char *key, kl_path *rest) {
    FILE *file = fopen(kl_path_join(folder, name).text, "re");
    if (!file) return false;
    const size_t skipped = strlen(key);
    bool found = false;
    while (!found && fgets(rest->text, sizeof rest->text, file)) {
        found = strncmp(rest->text, key, skipped) == 0;
    }
    fclose(file);
    if (found) memmove(rest->text, rest->text + skipped, strlen(rest->text + skipped) + 1);
    return found;
}

/* Words such as "max" and "-1" give `otherwise`. */
static uint64_t parse_number(const char *text, uint64_t otherwise) {
    text += strspn(text, " \t");
    return isdigit((unsigned char)*text) ? strtoull(text, NULL, 10) : otherwise;
}

static uint64_t read_number(const char *folder, const char *name, const char *key,
                            uint64_t otherwise) {
    kl_path line;
    return read_line(folder, name, key, &line) ? parse_number(line.text, otherwise) : otherwise;
}

static uint64_t left_of(uint64_t limit, uint64_t used) {
    return limit == UNLIMITED ? UNLIMITED : limit - KL_MIN(limit, used);
}

/* ---- Cgroups ---- */

/* What the cgroup in one folder allows. */
typedef uint64_t cgroup_limit(const char *folder);

/* A limit binds the whole subtree. In a container the mount is often the process's own group,
 * whose path then names nothing; the walk up gets there too. */
static uint64_t least_up_to_mount(const char *mount, const char *group, cgroup_limit *limit) {
    kl_path folder = kl_path_join(mount, group + strspn(group, "/"));
    uint64_t least = UNLIMITED;
    while (strlen(folder.text) >= strlen(mount)) {
        const uint64_t allowed = limit(folder.text);
        least = KL_MIN(least, allowed);
        *strrchr(folder.text, '/') = '\0';
    }
    return least;
}

static bool lists(char *controllers, const char *wanted) {
    for (const char *name; (name = strsep(&controllers, ","));) {
        if (strcmp(name, wanted) == 0) return true;
    }
    return false;
}

/* Lines of /proc/self/cgroup read "id:controllers:group"; version 2 has no controllers. */
static uint64_t least_of_cgroups(const char *root, const char *controller, cgroup_limit *version1,
                                 cgroup_limit *version2) {
    FILE *file = fopen(kl_path_join(root, "proc/self/cgroup").text, "re");
    if (!file) return UNLIMITED;
    const kl_path mounts = kl_path_join(root, "sys/fs/cgroup");
    uint64_t least = UNLIMITED;
    for (kl_path line; fgets(line.text, sizeof line.text, file);) {
        char *group = line.text;
        group[strcspn(group, "\n")] = '\0';
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        uint64_t allowed = UNLIMITED;
        if (group && !*controllers) {
            allowed = least_up_to_mount(mounts.text, group, version2);
        } else if (group && lists(controllers, controller)) {
            allowed =
                least_up_to_mount(kl_path_join(mounts.text, controller).text, group, version1);
        }
        least = KL_MIN(least, allowed);
    }
    fclose(file);
    return least;
}

/* ---- CPUs ---- */

static uint64_t cpus_of_quota(uint64_t quota, uint64_t period) {
    return quota == UNLIMITED || !period ? UNLIMITED : KL_CEIL_DIV(quota, period);
}

static uint64_t cpu_limit_1(const char *folder) {
    return cpus_of_quota(read_number(folder, "cpu.cfs_quota_us", "", UNLIMITED),
                         read_number(folder, "cpu.cfs_period_us", "", 0));
}

static uint64_t cpu_limit_2(const char *folder) {
    kl_path line;
    if (!read_line(folder, "cpu.max", "", &line)) return UNLIMITED;
    return cpus_of_quota(parse_number(line.text, UNLIMITED),
                         parse_number(line.text + strcspn(line.text, " "), 0));
}

/* The lowest-numbered CPU of the same core. */
static size_t core_of(const char *root, size_t cpu) {
    char name[96];
    snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%zu/topology/thread_siblings_list", cpu);
    return read_number(root, name, "", cpu);
}

kl_cpu_counts kl_probe_cpus(const char *root) {
    cpu_set_t allowed[MAX_CPUS / CPU_SETSIZE], cores[MAX_CPUS / CPU_SETSIZE];
    if (sched_getaffinity(0, sizeof allowed, allowed) != 0) return (kl_cpu_counts){1, 1};
    CPU_ZERO_S(sizeof cores, cores);
    for (size_t cpu = 0; cpu < MAX_CPUS; cpu++) {
        if (CPU_ISSET_S(cpu, sizeof allowed, allowed)) {
            CPU_SET_S(core_of(root, cpu), sizeof cores, cores);
        }
    }
    const uint64_t limit = least_of_cgroups(root, "cpu", cpu_limit_1, cpu_limit_2);
    const int32_t quota = (int32_t)KL_MIN(limit, MAX_CPUS);
    const int32_t logical = CPU_COUNT_S(sizeof allowed, allowed);
    const int32_t physical = CPU_COUNT_S(sizeof cores, cores);
    return (kl_cpu_counts){KL_MAX(1, KL_MIN(logical, quota)), KL_MAX(1, KL_MIN(physical, quota))};
}

/* ---- Memory ---- */

static uint64_t memory_limit_1(const char *folder) {
    const uint64_t cache = read_number(folder, "memory.stat", "total_inactive_file ", 0) +
                           read_number(folder, "memory.stat", "total_active_file ", 0);
    return left_of(read_number(folder, "memory.limit_in_bytes", "", UNLIMITED),
                   left_of(read_number(folder, "memory.usage_in_bytes", "", 0), cache));
}

static uint64_t memory_limit_2(const char *folder) {
    const uint64_t cache = read_number(folder, "memory.stat", "inactive_file ", 0) +
                           read_number(folder, "memory.stat", "active_file ", 0);
    const uint64_t hard = read_number(folder, "memory.max", "", UNLIMITED);
    const uint64_t throttled = read_number(folder, "memory.high", "", UNLIMITED);
    return left_of(KL_MIN(hard, throttled),
                   left_of(read_number(folder, "memory.current", "", 0), cache));
}

static uint64_t left_of_rlimit(const char *root, rlim_t limit, const char *usage_key) {
    if (limit == RLIM_INFINITY) return UNLIMITED;
    return left_of(limit, read_number(root, "proc/self/status", usage_key, 0) * KIBIBYTE);
}

size_t kl_probe_memory(const char *root) {
    struct rlimit space = {RLIM_INFINITY, RLIM_INFINITY}, data = space;
    getrlimit(RLIMIT_AS, &space);
    getrlimit(RLIMIT_DATA, &data);
    const uint64_t limits[] = {
        read_number(root, "proc/meminfo", "MemAvailable:", UNLIMITED / KIBIBYTE) * KIBIBYTE,
        least_of_cgroups(root, "memory", memory_limit_1, memory_limit_2),
        left_of_rlimit(root, space.rlim_cur, "VmSize:"),
        left_of_rlimit(root, data.rlim_cur, "VmData:"),
    };
    uint64_t least = UNLIMITED;
    for (size_t i = 0; i < KL_COUNT(limits); i++) least = KL_MIN(least, limits[i]);
    return least;
}
