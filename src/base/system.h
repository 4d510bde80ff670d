/* How much of the machine this process may use. `root` is the folder that holds /proc and /sys.
 * A limit that cannot be read counts as no limit. */
#ifndef KEEL_BASE_SYSTEM_H
#define KEEL_BASE_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

#define KL_THIS_SYSTEM "/"

/* Both honour the affinity mask and the CPU quotas of cgroups, and are at least 1. */
typedef struct kl_cpu_counts {
    int32_t logical;
    int32_t physical; /* hardware threads of one core count once */
} kl_cpu_counts;

kl_cpu_counts kl_probe_cpus(const char *root);

/* The bytes that the process can still map and touch without swapping: the least that the
 * machine, its cgroups, RLIMIT_AS and RLIMIT_DATA leave. File cache counts as free. */
size_t kl_probe_memory(const char *root);

#endif
