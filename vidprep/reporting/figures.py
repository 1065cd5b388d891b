"""Create and save Matplotlib figures, without pyplot's global state."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from vidprep.storage import open_atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def create_figure(width_inches: float, height_inches: float) -> "Figure":
    from matplotlib.figure import Figure  # It is slow to import, and most commands do not need it.

    return Figure((width_inches, height_inches), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    with open_atomic(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png")
