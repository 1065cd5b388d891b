"""`vidprep train`: train or resume a run, and score the result."""

import gc
import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from vidprep import open_dataset
from vidprep.dataset import Dataset
from vidprep.errors import translate_os_errors
from vidprep.inference import InputSpec
from vidprep.reporting import print_lines
from vidprep.scores import Metrics, get_clip_groups, resolve_positive_class
from vidprep.trainer.checkpoint import LAST_CHECKPOINT_NAME
from vidprep.trainer.config import Config, resolve_config
from vidprep.trainer.distributed import DistributedContext, init_distributed
from vidprep.trainer.family import Family, create_fold_config, find_family, open_family_directory, write_family_results
from vidprep.trainer.loop import TrainingRun
from vidprep.trainer.models import validate_factory_overrides
from vidprep.trainer.output import write_json
from vidprep.trainer.results import BestEpoch, TrainingResults, read_results
from vidprep.trainer.run_directory import RunDirectory, open_run_directory, redact_config
from vidprep.trainer.scoring import add_score_caveats


@translate_os_errors()
def train_model(
    config: str | os.PathLike[str] | Config,
    data: str | os.PathLike[str] | Dataset,
    *,
    output_directory: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **settings: Any,
) -> TrainingResults:
    """Train a model on a built dataset, or resume the run in `output_directory`, and score the result.

    If the `protocol` setting names a family, such as `fold`, each of its folds is a run in a subdirectory (`fold1`,
    `fold2` and so on), and the results pool their held-out clips. Folds that have finished are not trained again.

    Under torchrun, or if `torch.distributed` is initialised, every rank must make the same call, and every rank gets
    the results. A process group that the caller created stays open. Training reseeds torch's global random generator.

    Args:
        config: A built-in config's name, the path of a YAML file, or a `Config`.
        data: A built dataset, or its path or URL. The `cache` setting applies only to a URL.
        output_directory: The run directory. The default is `runs/NAME-PROTOCOL`, where NAME is the config's name,
            or the model's name for a `Config`.
        progress: Whether to print a line for each epoch, and progress bars on a terminal.
        **settings: Fields of `Config` that override `config`, such as `epochs=8`.

    Returns:
        The content of the run's results.json.

    Raises:
        UsageError: If a setting is invalid, `output_directory` contains another run or other files, the initial
            weights were trained on held-out clips, or training diverges.
        CorruptDataError: If the dataset or a checkpoint is damaged.
        NetworkError: If the initial weights cannot be downloaded.
        ResourceError: If the device is unavailable or the disk is full.
        KeyboardInterrupt: After SIGINT or SIGTERM, if called in the main thread. The run has been saved, and the
            same call resumes it.
    """
    run_config = resolve_config(config, settings).resolve_normalization()
    dataset = data if isinstance(data, Dataset) else open_dataset(data, cache=run_config.cache)
    family = find_family(dataset, run_config.protocol)
    protocol = family.name if family else dataset.resolve_protocol(run_config.protocol)
    path = resolve_run_directory(output_directory, config, protocol)
    first_run_path = path / family.protocols[0] if family else path
    if not (first_run_path / LAST_CHECKPOINT_NAME).exists():
        validate_factory_overrides(run_config, settings)
    with init_distributed(run_config.device) as distributed:
        if family:
            return _train_family(family, run_config, dataset, path, distributed, progress)
        return _train_run(run_config, dataset, path, distributed, progress)


def resolve_run_directory(
    output_directory: str | os.PathLike[str] | None, config: str | os.PathLike[str] | Config, protocol: str
) -> Path:
    """`output_directory`, or the default for `config` and `protocol`."""
    if output_directory is not None:
        return Path(output_directory).expanduser()
    name = config.model.rpartition(":")[2] if isinstance(config, Config) else Path(config).stem
    return Path("runs", f"{name}-{protocol}")


def count_multiply_adds(model: torch.nn.Module, input_spec: InputSpec, device: torch.device) -> int:
    """In the convolutions and matrix products of one view."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(torch.zeros(1, *input_spec.view_shape, device=device))
    return int(counter.get_total_flops()) // 2


def _train_run(
    config: Config, dataset: Dataset, path: Path, distributed: DistributedContext, show_progress: bool
) -> TrainingResults:
    with open_run_directory(path) if distributed.is_primary else nullcontext() as directory:
        run = TrainingRun(config, dataset, directory, distributed, show_progress)
        run.train_remaining_epochs()
        return _finish_run(run)


def _train_family(
    family: Family, config: Config, dataset: Dataset, path: Path, distributed: DistributedContext, show_progress: bool
) -> TrainingResults:
    with open_family_directory(path, family, config, dataset) if distributed.is_primary else nullcontext():
        results_by_fold = {}
        for number, protocol in enumerate(family.protocols, 1):
            if show_progress and distributed.is_primary:
                print_lines([f"Fold {number} of {len(family.protocols)}: {path / protocol}"])
            fold_config = create_fold_config(config, protocol)
            results_by_fold[protocol] = _train_run(fold_config, dataset, path / protocol, distributed, show_progress)
            gc.collect()  # A reference cycle would keep this fold's model on the device during the next one.
        return distributed.broadcast_result(
            lambda: write_family_results(path, family, config, dataset, results_by_fold)
        )


def _finish_run(run: TrainingRun) -> TrainingResults:
    """With `val` and `test`, the best epoch on `val` is scored on `test`. With one of them, the last epoch is."""
    run.validate_weights()
    split = run.scored_splits[-1] if run.scored_splits else None
    best = _describe_best_epoch(run)
    best_weights = run.distributed.broadcast_result(lambda: _read_selected_weights(run, best))
    selected_best = best if best_weights else None
    existing_results = run.distributed.broadcast_result(lambda: _read_existing_results(run.directory))
    if existing_results:
        is_same_checkpoint = (existing_results["headline"] == "best") == bool(selected_best)
        if is_same_checkpoint and existing_results["split"] in (split, "test"):  # The test split is scored only once.
            return existing_results

    model = run.stepper.evaluation_model
    history = run.progress.history
    results: TrainingResults = {
        # The round trip turns tuples into lists, so that the return value equals the file's content.
        "config": json.loads(json.dumps(redact_config(run.config).to_dict())),
        "data": run.data_summary,
        "protocol_family": run.dataset.get_protocol_family(run.protocol),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "multiply_adds": count_multiply_adds(model, run.input_spec, run.distributed.device),
        "train_seconds": sum(row["seconds"] for row in history),
        "headline": "best" if selected_best else "last",
        "epoch": selected_best["epoch"] if selected_best else len(history),
        "best": best,
        "split": split,
        "metrics": None,
    }
    if best_weights:
        model.load_state_dict(best_weights)
    if split:
        results["metrics"] = _score_final_split(run, split, is_best_epoch=bool(selected_best))
    if run.directory:
        write_json(run.directory.results_path, results)
    return run.distributed.broadcast_result(lambda: results)  # Each rank has measured its own `train_seconds`.


def _describe_best_epoch(run: TrainingRun) -> BestEpoch | None:
    epoch = run.progress.find_best_epoch()
    if epoch is None:
        return None
    return {"epoch": epoch, "split": run.held_out_splits[0], "top1": run.progress.history[epoch - 1]["held_out_top1"]}


def _score_final_split(run: TrainingRun, split: str, is_best_epoch: bool) -> Metrics:
    scores = run.score_split(run.create_split_loader(split))
    scores.mark_leaked_clips(run.find_leaked_ids(split))
    if run.directory:
        scores.write_tables(run.directory.path / split)
    metrics = scores.compute_metrics(
        get_clip_groups(run.dataset, run.protocol), resolve_positive_class(run.dataset.classes)
    )
    selected_on = run.list_selection_records() if is_best_epoch else []
    add_score_caveats(metrics, selected_on, run.dataset, split, run.protocol)
    return metrics


def _read_existing_results(directory: RunDirectory | None) -> TrainingResults | None:
    if directory and directory.results_path.exists() and directory.last_checkpoint_path.exists():
        return read_results(directory.results_path)
    return None


def _read_selected_weights(run: TrainingRun, best: BestEpoch | None) -> dict[str, torch.Tensor] | None:
    """None if the last epoch is to be scored: without both `val` and `test`, or if best.pt was lost."""
    if not run.directory or not best or len(run.held_out_splits) < 2:
        return None
    return run.directory.load_best_weights(run.config, run.data_summary, best["epoch"])
