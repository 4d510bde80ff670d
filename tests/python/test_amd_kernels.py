"""The portable GPU kernels compile for AMD GPUs. Nothing here runs them."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
KERNELS = sorted((SOURCE / "backends/gpu/kernels/portable").glob("*.cu"))
FLAGS = shlex.split(
    "-x hip --offload-device-only -nogpulib -nogpuinc -mcode-object-version=5 -O3 -S "
    "-ffp-contract=off -fno-gpu-flush-denormals-to-zero -fhip-fp32-correctly-rounded-divide-sqrt "
    "-Wall -Wextra -Werror -Wno-unused-function -Wno-unused-command-line-argument"
)
SHARED_BYTES = 64 * 1024


def sizes(assembly, field):
    return [int(size) for size in re.findall(rf"\.{field}: +(\d+)", assembly)]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda path: path.stem)
@pytest.mark.parametrize(
    "target",
    ["gfx1100", *(pytest.param(t, marks=pytest.mark.slow) for t in ("gfx1151", "gfx1200"))],
)
def test_compiles_without_spills(kernel, target):
    command = ["clang-19", f"--offload-arch={target}", *FLAGS, f"-I{SOURCE}", kernel, "-o", "-"]
    compiled = subprocess.run(command, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    assert set(sizes(compiled.stdout, "wavefront_size")) == {32}
    assert set(sizes(compiled.stdout, "vgpr_spill_count")) == {0}
    assert max(sizes(compiled.stdout, "group_segment_fixed_size")) <= SHARED_BYTES
