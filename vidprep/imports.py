"""Import an object of the user's, given as `package.module:name`."""

import importlib
import re
import sys
from typing import Any

from vidprep.errors import UsageError


def is_import_path(text: str) -> bool:
    """Whether `text` has the form `package.module:name`."""
    return bool(re.fullmatch(r"\w[\w.]*:\w+", text))


def import_object(import_path: str, kind: str) -> Any:
    """Import `package.module:name`. `kind`, such as `model`, names the object in an error message.

    Importing runs code, so `import_path` must come from the user, and never from a dataset or a checkpoint.
    """
    module_name, _, object_name = import_path.partition(":")
    if "" not in sys.path:  # The `vidprep` command, unlike `python`, does not import from the working directory.
        sys.path.append("")
    importlib.invalidate_caches()  # A notebook may have written the module a moment ago.
    try:
        return getattr(importlib.import_module(module_name), object_name)
    except (ModuleNotFoundError, AttributeError) as error:
        advice = "Omit .py from its name" if module_name.endswith(".py") else "Run in its directory, or install it"
        raise UsageError(f"Cannot find the {kind} {import_path}: {error}. {advice}.") from error
