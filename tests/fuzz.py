"""Fuzz vidprep's parsers: `make fuzz`, or `python tests/fuzz.py TARGET -max_total_time=60`.

A parser may reject its input with an error meant for users. Any other exception is a bug: add its input to
REGRESSION_INPUTS in test_parsers.py.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["vidprep"]):
    from parsers import TARGETS, run_target

if __name__ == "__main__":
    target_name = sys.argv.pop(1)
    with tempfile.TemporaryDirectory() as corpus_directory:
        Path(corpus_directory, "sample").write_bytes(TARGETS[target_name].sample)
        atheris.Setup([*sys.argv, "-timeout=10", corpus_directory], lambda data: run_target(target_name, data))
        atheris.Fuzz()
