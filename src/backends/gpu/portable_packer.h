/* The `portable` layout of quantized weights. */
#ifndef KEEL_GPU_PORTABLE_PACKER_H
#define KEEL_GPU_PORTABLE_PACKER_H

#include "backends/gpu/memory.h"

extern const kl_gpu_packer kl_portable_packer;

#endif
