#include "backends/cpu/isa.h"

#include "base/error.h"

static bool always(void) {
    return true;
}

static bool never(void) {
    return false;
}

#if defined(__x86_64__)
#include <cpuid.h>

/* The builtin also checks that the system saves the registers. Clang's does not know F16C. */
static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw");
}

static bool has_avx512_vnni(void) {
    return has_avx512() && __builtin_cpu_supports("avx512vnni");
}

#define ON_X86(isa) &kl_##isa##_kernels, has_##isa
#else
#define ON_X86(isa) NULL, never
#endif

#if defined(__aarch64__)
#include <sys/auxv.h>

static bool has_neon(void) {
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}

#define ON_ARM(isa) &kl_##isa##_kernels, has_##isa
#else
#define ON_ARM(isa) NULL, never
#endif

const kl_cpu_isa kl_cpu_isas[] = {{"scalar", NULL, always},
                                  {"avx2", ON_X86(avx2)},
                                  {"avx512", ON_X86(avx512)},
                                  {"avx512-vnni", ON_X86(avx512_vnni)},
                                  {"neon", ON_ARM(neon)}};

keel_status kl_cpu_isa_choose(const char *name, const kl_cpu_isa **isa, keel_error *error) {
    const kl_cpu_isa *best = kl_cpu_isas, *named = NULL;
    for (const kl_cpu_isa *each = kl_cpu_isas; each < kl_cpu_isas + KL_CPU_ISA_COUNT; each++) {
        if (each->is_available()) best = each;
        if (strcmp(name, each->name) == 0) named = each;
    }
    if (strcmp(name, "auto") == 0) named = best;
    if (!named) {
        return KL_FAIL_FIELD(
            error, KEEL_INVALID_ARGUMENT, "cpu_isa",
            "--cpu-isa must be auto, scalar, avx2, avx512, avx512-vnni or neon, not '%s'", name);
    }
    if (!named->is_available()) {
        return KL_FAIL_FIELD(error, KEEL_UNSUPPORTED, "cpu_isa",
                             "this CPU does not have %s; the best --cpu-isa for it is %s", name,
                             best->name);
    }
    *isa = named;
    return KEEL_OK;
}
