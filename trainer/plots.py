"""The plots of `train`."""

from collections.abc import Sequence
from pathlib import Path

from vidprep.reporting import create_figure, save_figure
from vidprep.trainer.progress import EpochRow


def plot_training_curves(path: Path, history: Sequence[EpochRow]) -> None:
    figure = create_figure(9, 3.2)
    epochs = [row["epoch"] for row in history]
    for axes, metric in zip(figure.subplots(1, 2), ("loss", "top1"), strict=True):
        for column in history[0]:
            split, _, column_metric = column.partition("_")
            if column_metric == metric:
                axes.plot(epochs, [row[column] for row in history], ".-", label=split)
        axes.set(xlabel="epoch", ylabel=metric)
        axes.legend()
    save_figure(figure, path)
