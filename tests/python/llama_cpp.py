"""llama.cpp's own programs, as an oracle and as the maker of quantized files."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import pytest

INSTALLER = Path(__file__).parents[2] / "scripts/install-llama-cpp.sh"
NO_CONDA = 77


@dataclass
class LlamaCpp:
    folder: Path  # of llama-server and the other programs

    @classmethod
    def install(cls):
        result = subprocess.run([INSTALLER], capture_output=True, text=True)
        if result.returncode == NO_CONDA:
            pytest.skip(result.stderr)
        assert result.returncode == 0, result.stderr
        return cls(Path(result.stdout.strip()))

    def run(self, program, *arguments):
        command = [self.folder / program, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout

    def quantize(self, source, target, mix, *flags):
        self.run("llama-quantize", *flags, source, target, mix, 1)

    def split(self, source, prefix, *flags):
        """The parts, in order."""
        self.run("llama-gguf-split", "--split", *flags, source, prefix)
        return sorted(prefix.parent.glob(f"{prefix.name}-*.gguf"))

    def logits(self, model, text):
        """The tokens of a text, and a row of logits for each."""
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "results.gguf"
            flags = ["--output", output, "--threads", 1, "--ctx-size", 2048, "--no-escape"]
            # From 32 rows on, this build would dequantize for MKL instead of running its kernels.
            flags += ["--ubatch-size", 31]
            # Its flash attention sums in F16, which would count against it, and is very slow.
            flags += ["--flash-attn", "off"]
            self.run("llama-results", "--model", model, "--prompt", text, *flags)
            found = {each.name: np.array(each.data) for each in gguf.GGUFReader(output).tensors}
        return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)
