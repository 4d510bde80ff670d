/* The instruction sets that --cpu-isa names. */
#ifndef KEEL_BACKENDS_CPU_ISA_H
#define KEEL_BACKENDS_CPU_ISA_H

#include "backends/cpu/kernels.h"

typedef struct kl_cpu_isa {
    const char *name;
    const kl_cpu_kernels *kernels; /* NULL for "scalar", and where the build has none */
    bool (*is_available)(void);
} kl_cpu_isa;

enum { KL_CPU_ISA_COUNT = 5 };

/* From the slowest, "scalar", to the fastest. */
extern const kl_cpu_isa kl_cpu_isas[KL_CPU_ISA_COUNT];

/* "auto" gives the fastest that this CPU has. One that it lacks is KEEL_UNSUPPORTED. */
keel_status kl_cpu_isa_choose(const char *name, const kl_cpu_isa **isa, keel_error *error);

#endif
