"""Run one case: `python -m gpu_check.cases NAME DATA_DIRECTORY`.

A case is a function named `check_*`. Its docstring is its title in the report, and it may return a note.
"""

import sys
from pathlib import Path

from gpu_check import loader_cases, process_cases, trainer_cases
from gpu_check.environment import CaseNotApplicable, Environment

SKIP_EXIT_STATUS = 77


def list_cases():
    modules = trainer_cases, process_cases, loader_cases
    return [value for module in modules for name, value in vars(module).items() if name.startswith("check_")]


if __name__ == "__main__":
    case = next(case for case in list_cases() if case.__name__ == sys.argv[1])
    try:
        print(case(Environment(Path(sys.argv[2]))) or "-")
    except CaseNotApplicable as reason:
        print(reason)
        sys.exit(SKIP_EXIT_STATUS)
