"""The plots of `predict`. Class and file names are never parsed as Matplotlib's mathtext."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vidprep.inference.alarms import AlarmMetrics
from vidprep.inference.records import VideoPrediction
from vidprep.pixels import Pixels
from vidprep.reporting import create_figure, escape_control_characters, save_figure

# Timelines with this many windows or more are drawn without point markers.
_MARKER_LIMIT = 200
_MAX_PLOTTED_CLASSES = 6
_LABELLED_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9, 0.99)


def plot_timeline(path: Path, title: str, prediction: VideoPrediction, positive_class: str | None) -> None:
    """Plot the positive class, or else the classes with the highest maxima."""
    windows = prediction["windows"]
    classes = prediction["classes"]
    probabilities = np.array([window["scores"] for window in windows])
    if positive_class is None:
        labels = sorted(np.argsort(-probabilities.max(0))[:_MAX_PLOTTED_CLASSES].tolist())
    else:
        labels = [classes.index(positive_class)]
    midpoints = np.array([(window["start"] + window["end"]) / 2 for window in windows])
    # NaN breaks the line at each gap.
    gap_starts = [gap["start"] for gap in (*prediction["damaged_ranges"], *prediction["gaps"])]
    break_indices = np.searchsorted(midpoints, gap_starts)
    midpoints = np.insert(midpoints, break_indices, np.nan)
    probabilities = np.insert(probabilities, break_indices, np.nan, axis=0)

    figure = create_figure(12, 3)
    axes = figure.subplots()
    line_style = ".-" if len(windows) < _MARKER_LIMIT else "-"
    lines = []
    for label in labels:
        (line,) = axes.plot(midpoints, probabilities[:, label], line_style)
        lines.append(line)
        events = [event for event in prediction["events"] if event["class"] == classes[label]]
        bars = [(event["start"], event["end"] - event["start"]) for event in events]
        axes.broken_barh(bars, (-0.02, 1.04), color=line.get_color(), alpha=0.15, linewidth=0)
    start_seconds = 0 if len(windows) == prediction["window_count"] else windows[0]["start"]
    axes.set(xlabel="seconds", ylabel="probability", xlim=(start_seconds, windows[-1]["end"]), ylim=(-0.02, 1.02))
    axes.set_title(escape_control_characters(title), parse_math=False)
    class_names = [escape_control_characters(classes[label]) for label in labels]
    legend = axes.legend(lines, class_names, loc="upper left", bbox_to_anchor=(1, 1))
    for text in legend.get_texts():
        text.set_parse_math(False)
    # An automatic layout draws the figure twice, and then costs more than scoring a short clip does.
    figure.set_layout_engine(None)
    legend_fraction = legend.get_window_extent().width / figure.bbox.width
    figure.subplots_adjust(left=0.055, right=max(0.4, 0.985 - legend_fraction), bottom=0.16, top=0.9)
    save_figure(figure, path)


def plot_keyframes(path: Path, title: str, frames: Sequence[Pixels], timestamps: Sequence[float]) -> None:
    height, width, _ = frames[0].shape
    figure = create_figure(2 * len(frames), 2 * height / width + 0.7)
    (axes_row,) = figure.subplots(1, len(frames), squeeze=False)
    for axes, frame, timestamp in zip(axes_row, frames, timestamps, strict=True):
        axes.imshow(frame)
        axes.set(title=f"{timestamp:.3f} s", xticks=[], yticks=[])
    figure.suptitle(escape_control_characters(title), parse_math=False)
    save_figure(figure, path)


def plot_alarm_curve(path: Path, curve: Sequence[AlarmMetrics], chosen: AlarmMetrics, hours: float) -> None:
    """Recall against false alarms, and beside it the shares of incidents and of calm time that events cover."""
    thresholds = [point["threshold"] for point in curve]
    false_alarm_rates = [point["false_alarms_per_hour"] for point in curve]
    figure = create_figure(11, 4)
    tradeoff_axes, threshold_axes = figure.subplots(1, 2)
    if chosen["recall"] is None:
        tradeoff_axes.plot(thresholds, false_alarm_rates, ".-")
        tradeoff_axes.set(xlabel="threshold", ylabel="false alarms per hour")
    else:
        recalls = [point["recall"] or 0 for point in curve]
        tradeoff_axes.plot(false_alarm_rates, recalls, ".-")
        tradeoff_axes.plot(chosen["false_alarms_per_hour"], chosen["recall"], "o", color="tab:red")
        # Several thresholds can give one point, which is labelled with the highest.
        labels = {
            (rate, recall): f"{threshold:g}"
            for threshold, rate, recall in zip(thresholds, false_alarm_rates, recalls, strict=True)
            if threshold in _LABELLED_THRESHOLDS
        }
        labels[chosen["false_alarms_per_hour"], chosen["recall"]] = f"{chosen['threshold']:g}"
        for position, label in labels.items():
            tradeoff_axes.annotate(label, position, xytext=(5, -12), textcoords="offset points")
        tradeoff_axes.set(xlabel="false alarms per hour", ylabel="recall", ylim=(-0.08, 1.05))
        threshold_axes.plot(thresholds, recalls, ".-", label="recall")
    calm_fractions = [point["calm_time_in_alarm"] or 0 for point in curve]
    threshold_axes.plot(thresholds, calm_fractions, ".-", color="tab:orange", label="calm time in alarm")
    threshold_axes.axvline(chosen["threshold"], color="tab:red", linewidth=1)
    threshold_axes.set(xlabel="threshold", ylabel="fraction", ylim=(-0.08, 1.05))
    threshold_axes.legend()
    figure.suptitle(f"{chosen['incidents']:,} incidents in {hours:.3g} hours")
    save_figure(figure, path)
