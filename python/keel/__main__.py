"""Runs the keel program that comes with the package."""

import os
import sys

from keel._c import NATIVE


def main() -> None:
    os.execv(NATIVE / "keel", ["keel", *sys.argv[1:]])


if __name__ == "__main__":
    main()
