/* Makes a CPU backend behave as a GPU does for the step loop: it takes carried tokens, and a step's
 * samples and logits are garbage until that step has been waited for. */
#ifndef KEEL_TESTS_ENGINE_LATE_BACKEND_H
#define KEEL_TESTS_ENGINE_LATE_BACKEND_H

#include "engine/engine.h"

/* Call before the first request. Lasts as long as the engine. */
void deliver_late(keel_engine *engine, int32_t carried_readouts);

#endif
