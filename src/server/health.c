#include "server/health.h"

bool health_check(health *seen, const keel_engine_stats *stats, double now, double stall_timeout,
                  openai_error *error) {
    bool busy = stats->running || stats->waiting;
    if (!busy || !seen->busy || stats->steps != seen->steps) {
        *seen = (health){stats->steps, busy, now};
    }
    if (stall_timeout > 0 && now - seen->since > stall_timeout) {
        return openai_fail(error, OPENAI_ENGINE_STUCK, NULL,
                           "the engine has not finished a step for %.0f seconds",
                           now - seen->since);
    }
    return !stats->failed_steps ||
           openai_fail(error, OPENAI_DEVICE_FAILED, NULL, "the device failed the last step");
}
