"""The GGUF files that tests share. They are kept in the build folder until their recipe changes."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import gguf_checkpoints
import gguf_convert
from llama_cpp import LlamaCpp

FLOAT_TYPES = ["F32", "F16", "BF16"]


def recipe_digest(*modules):
    return hashlib.sha256(b"".join(Path(each).read_bytes() for each in modules)).hexdigest()[:12]


@dataclass
class Shelf:
    folder: Path

    @classmethod
    def open(cls, build):
        folder = (
            build
            / "gguf"
            / recipe_digest(__file__, gguf_convert.__file__, gguf_checkpoints.__file__)
        )
        if not folder.exists():
            shutil.rmtree(folder.parent, ignore_errors=True)
            folder.mkdir(parents=True)
        return cls(folder)

    def keep(self, name, write):
        """The file or folder of this name, which `write(path)` makes unless it is there."""
        path, partial = self.folder / name, self.folder / f"partial-{name}"
        if not path.exists():
            write(partial)
            partial.rename(path)
        return path

    def tiny_checkpoint(self, name):
        """The folder of a model in gguf_checkpoints.CASES."""
        return self.keep(name, lambda folder: gguf_checkpoints.write(name, folder))

    def tiny_gguf(self, name, kind="BF16", *flags):
        return self.gguf(name, self.tiny_checkpoint(name), kind, "qwen2", *flags)

    def gguf(self, name, checkpoint, kind, pre, *flags):
        """The checkpoint in a float type, or in a mix that llama-quantize makes with `flags`."""

        def write(path):
            if kind in FLOAT_TYPES:
                gguf_convert.convert(checkpoint, path, kind, pre)
            else:
                source = self.gguf(name, checkpoint, "BF16", pre)
                LlamaCpp.install().quantize(source, path, kind, *flags)

        return self.keep(f"{name}-{kind}{''.join(flags)}.gguf", write)
