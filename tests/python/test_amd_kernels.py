"""The AMD code objects of the build, as LLVM's tools read them. Nothing here runs them."""

import re
import struct
import subprocess
from pathlib import Path

import pytest

TARGETS = ["gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201"]
MODULES = sorted((Path(__file__).parents[2] / "src/backends/gpu/kernels/portable").glob("*.cu"))
SHARED_BYTES = 64 * 1024
# These round in their own way, or lose the sign of a zero.
INEXACT = r"\bv_(dot2\w*|wmma_b?f\w*|ma[dc]_(legacy_)?f\d+|fma_mix(lo|hi)\w*)\b"


@pytest.fixture(params=TARGETS)
def objects(build, request):
    """One target's code objects, by module."""
    chosen = re.search(r"KEEL_AMD_TARGETS:STRING=(.*)", (build / "CMakeCache.txt").read_text())[1]
    if chosen and request.param not in chosen:
        pytest.skip("this build leaves the target out")
    folder = build / "src/backends/gpu/hip" / request.param / "portable"
    return {module.stem: folder / f"{module.stem}.hsaco" for module in MODULES}


def read(tool, *arguments):
    return subprocess.run([tool, *arguments], capture_output=True, text=True, check=True).stdout


def values(text, field):
    return {int(value) for value in re.findall(rf"{field}:? +(\d+)", text)}


def test_no_kernel_spills_or_exceeds_shared_memory(objects):
    notes = read("llvm-readelf-19", "--notes", *objects.values())
    assert values(notes, "wavefront_size") == {32}
    for field in "vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size":
        assert values(notes, field) == {0}, field
    assert max(values(notes, "group_segment_fixed_size")) <= SHARED_BYTES


@pytest.mark.slow
def test_kernels_round_to_nearest_and_keep_subnormals(objects):
    """A descriptor's byte 48 starts COMPUTE_PGM_RSRC1, whose bits 12 to 19 are the float mode."""
    modes = set()
    for path in objects.values():
        image = path.read_bytes()
        for address in re.findall(r"(\w+) R \w+\.kd", read("llvm-nm-19", path)):
            modes.add(struct.unpack_from("<I", image, int(address, 16) + 48)[0] >> 12 & 0xFF)
    assert modes == {0xF0}


@pytest.mark.slow
def test_the_instructions_are_exact_and_the_fast_ones(objects):
    listing = read("llvm-objdump-19", "--disassemble", *objects.values()) + "\n"
    assert not re.search(INEXACT, listing)
    code = dict(re.findall(r"<(\w+)>:\n(.*?)\n\n", listing, re.DOTALL))
    assert "v_dot4_i32_iu8" in code["quantized_thin"]
    assert "v_wmma_i32_16x16x16_iu8" in code["quantized_broad"]
    for kernel in "quantized_thin", "quantized_broad", "portable_thin", "portable_attention":
        assert "global_load_b128" in code[kernel]


def test_the_program_holds_them_as_they_are(build, objects):
    program = (build / "keel").read_bytes()
    assert all(path.read_bytes() in program for path in objects.values())
