"""The training loop."""

import math
import time
from dataclasses import replace

import numpy as np
import torch

from vidprep.dataset import Dataset
from vidprep.errors import UsageError
from vidprep.loaders import ClipLoader
from vidprep.progress import create_progress_bar
from vidprep.reporting import print_lines
from vidprep.scores import SplitScores
from vidprep.trainer.checkpoint import Checkpoint, ResumeState
from vidprep.trainer.config import Config
from vidprep.trainer.data_summary import list_held_out_splits, summarize_data
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.footage import find_copied_ids, list_training_footage, merge_footage
from vidprep.trainer.initial_weights import InitialModel, create_initial_model
from vidprep.trainer.lineage import (
    ClipRecord,
    find_leaked_ids,
    list_split_records,
    list_training_records,
    merge_records,
    validate_held_out,
)
from vidprep.trainer.loading import create_evaluation_loader, create_training_loader
from vidprep.trainer.optimiser import compute_learning_rate, load_optimiser_state
from vidprep.trainer.progress import EpochRow, TrainingProgress
from vidprep.trainer.run_directory import RunDirectory, redact_config
from vidprep.trainer.scoring import score_split
from vidprep.trainer.signals import StopState, handle_stop_signals
from vidprep.trainer.step import Stepper
from vidprep.trainer.step_queue import QueueResults, StepQueue


class TrainingRun:
    """The state of a new or resumed run on one rank. `directory` is None on every rank but the primary one."""

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        directory: RunDirectory | None,
        distributed: DistributedContext,
        show_progress: bool = False,
    ) -> None:
        _validate_batch_size(config, distributed.world_size)
        self.protocol = dataset.resolve_protocol(config.protocol)
        self.config = config = replace(config, protocol=self.protocol).resolve_normalization()
        self.dataset = dataset
        self.directory = directory
        self.distributed = distributed
        self._show_progress = show_progress and distributed.is_primary

        self.input_spec = config.create_input_spec(dataset.classes)
        self.loader = create_training_loader(dataset, self.input_spec, config, distributed)
        self.held_out_splits = list_held_out_splits(dataset, self.protocol)
        # The held-out splits that this run may read.
        self.scored_splits = [split for split in self.held_out_splits if config.test or split != "test"]
        self._validation_loader = self.create_split_loader(self.scored_splits[0]) if self.scored_splits else None
        self.data_summary = summarize_data(dataset, self.protocol)

        checkpoint = distributed.broadcast_result(self._load_resumable_checkpoint)
        initial = self._create_initial_model(checkpoint)
        self.trained_on = merge_records(initial.trained_on, list_training_records(dataset, self.protocol))
        for split in self.held_out_splits:
            validate_held_out(self.trained_on, dataset, split, self.protocol)
        self.footage = list(initial.footage)
        if not (checkpoint and checkpoint.footage):
            own_footage = distributed.broadcast_result(lambda: list_training_footage(dataset, self.protocol))
            self.footage = merge_footage(initial.footage, own_footage)
        self._has_new_head = initial.has_new_head
        self.stepper = Stepper(initial.model, config, distributed, initial.has_new_head)
        self.progress = TrainingProgress()
        if checkpoint and checkpoint.resume:
            self._restore_state(checkpoint.resume)

        self._log(initial.log_message)
        self._log(f"Training on {distributed.device} in {str(self.stepper.dtype).removeprefix('torch.')}.")
        self._log(f"Loading with the {self.loader.backend} backend because {self.loader.backend_reason}.")
        if self.scored_splits and (leaked_ids := self.find_leaked_ids(self.scored_splits[0])):
            self._log(
                f"Each epoch's score includes {len(leaked_ids):,} {self.scored_splits[0]} clips "
                "that share footage with training clips."
            )
        if config.compile and self.progress.step < self.total_steps:
            self.stepper.capture_cuda_graph()

    @property
    def total_steps(self) -> int:
        return self.config.epochs * len(self.loader)

    def train_remaining_epochs(self) -> None:
        """SIGINT and SIGTERM save last.pt, and then raise KeyboardInterrupt."""
        if self.directory:
            if len(self.progress.history) < self.config.epochs:  # Any results describe other weights.
                self.directory.results_path.unlink(missing_ok=True)
            self.directory.start_logging(self.config, self.data_summary, self.progress.step)
            # The previous process may have been killed between writing last.pt and these files.
            self._write_epoch_files(self.directory)
        with handle_stop_signals() as stop_state:
            try:
                for epoch in range(len(self.progress.history), self.config.epochs):
                    # A run that was interrupted during validation has no steps left in this epoch.
                    if self.progress.step < (epoch + 1) * len(self.loader):
                        self.train_epoch(epoch, stop_state)
                    self._finish_epoch(epoch)
            except KeyboardInterrupt:
                self._save_last_checkpoint()
                raise
        if self.config.epochs == 0:
            self._save_last_checkpoint()

    def train_epoch(self, epoch: int, stop_state: StopState) -> None:
        config = self.config
        progress = self.progress
        steps_per_epoch = len(self.loader)
        stop_state.is_deferred = True
        self.stepper.set_train_mode()
        self.loader.set_epoch(epoch)
        save_deadline = time.monotonic() + 60 * config.save_minutes
        with create_progress_bar(
            f"Epoch {epoch + 1}/{config.epochs}",
            unit="step",
            enabled=self._show_progress,
            total=steps_per_epoch,
            initial=progress.step % steps_per_epoch,
        ) as progress_bar:
            queue = StepQueue(self.distributed)
            for step, batch in enumerate(self.loader, progress.step):
                queue.start_step()
                _seed_step(config.seed, step, self.distributed.rank)
                learning_rate = compute_learning_rate(config, step, steps_per_epoch)
                totals = self.stepper.run_step(batch["video"], batch["label"], learning_rate)
                if self.stepper.weight_average:
                    self.stepper.weight_average.update_weights(step)
                queue.end_step(totals, learning_rate)
                progress.step += 1
                progress_bar.update()

                is_save_due = time.monotonic() >= save_deadline
                # Reading is a collective operation, so only a single rank can decide by itself to read early.
                is_read_urgent = self.distributed.world_size == 1 and (stop_state.is_requested or is_save_due)
                is_last_step = progress.step % steps_per_epoch == 0
                if not (queue.is_full or is_read_urgent or is_last_step):
                    continue
                results = queue.read_results(stop_state.is_requested)
                self._record_results(results)
                status = f"loss {progress.mean_loss:.3f}, waiting for data {progress.data_wait_fraction:.0%}"
                progress_bar.set_postfix_str(status, refresh=False)
                if results.stop_requested:
                    raise KeyboardInterrupt
                if is_save_due:
                    self._save_last_checkpoint()
                    save_deadline = time.monotonic() + 60 * config.save_minutes
                queue.restart()
        stop_state.is_deferred = False
        if any(self.distributed.gather_objects(stop_state.is_requested)):
            raise KeyboardInterrupt

    def create_split_loader(self, split: str) -> ClipLoader:
        return create_evaluation_loader(self.dataset, split, self.input_spec, self.config, self.distributed.device)

    def score_split(self, loader: ClipLoader) -> SplitScores:
        model = self.stepper.evaluation_model
        return score_split(model, self.input_spec.classes, loader, self.distributed, self._show_progress)

    def find_leaked_ids(self, split: str) -> set[str]:
        leaked_ids = find_leaked_ids(self.trained_on, self.dataset, split, self.protocol)
        return leaked_ids | find_copied_ids(self.footage, self.dataset, split, self.protocol)

    def list_selection_records(self) -> list[ClipRecord]:
        """The clips on which the best epoch is chosen."""
        return list_split_records(self.dataset, self.held_out_splits[0], self.protocol)

    def validate_weights(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self.stepper.evaluation_model.state_dict().values()):
            raise _create_divergence_error(self.progress.step)

    def _load_resumable_checkpoint(self) -> Checkpoint | None:
        if not self.directory:
            return None
        training_records = list_training_records(self.dataset, self.protocol)
        return self.directory.load_resumable_checkpoint(self.config, self.data_summary, training_records)

    def _create_initial_model(self, checkpoint: Checkpoint | None) -> InitialModel:
        torch.manual_seed(self.config.seed)
        if checkpoint is None or checkpoint.resume is None:
            return create_initial_model(self.config, self.input_spec.classes, self._show_progress)
        return InitialModel(
            checkpoint.model(self.config.model),
            checkpoint.trained_on,
            has_new_head=checkpoint.resume["fresh_head"],
            log_message=f"Resuming from step {checkpoint.resume['progress']['step']:,} of {self.total_steps:,}.",
            footage=checkpoint.footage,
        )

    def _restore_state(self, state: ResumeState) -> None:
        self.progress = TrainingProgress.from_dict(state["progress"])
        load_optimiser_state(self.stepper.optimiser, state["optimiser"])
        if "training_weights" in state:
            self.stepper.model.load_state_dict(state["training_weights"])
        if state["scaler"]:
            self.stepper.scaler.load_state_dict(state["scaler"])
        self.loader.load_state_dict(state["loader"])

    def _record_results(self, results: QueueResults) -> None:
        """This precedes every save within an epoch, so no checkpoint follows a step that was not finite."""
        progress = self.progress
        batch_size = self.config.batch_size
        first_step = progress.step - len(results.steps)
        for step, result in enumerate(results.steps, first_step):
            if not math.isfinite(result.loss + result.gradient_norm):
                raise _create_divergence_error(step)
            progress.clip_count += batch_size
            progress.loss_sum += result.loss
            progress.correct_count += result.correct_count
            progress.data_wait_seconds += result.data_wait_seconds
            if self.directory:
                scalars = {"loss": result.loss / batch_size, "lr": result.learning_rate}
                self.directory.log_scalars("step", scalars, step + 1)
        progress.elapsed_seconds += results.elapsed_seconds

    def _finish_epoch(self, epoch: int) -> None:
        """Validate, add a row to the history, and save."""
        progress = self.progress
        row = {
            "epoch": epoch + 1,
            "lr": compute_learning_rate(self.config, progress.step - 1, len(self.loader)),
            "train_loss": progress.mean_loss,
            "train_top1": progress.correct_count / progress.clip_count,
        }
        self.distributed.broadcast_buffers(self.stepper.evaluation_model)
        if self._validation_loader is not None:
            scores = self.score_split(self._validation_loader)
            row["held_out_loss"] = scores.compute_loss()
            row["held_out_top1"] = scores.compute_metrics()["top1"]
        row["seconds"] = progress.elapsed_seconds
        row["waiting"] = progress.data_wait_fraction
        self.progress = TrainingProgress(progress.step, history=[*progress.history, row])
        if self.directory:
            self.directory.log_scalars("epoch", self._rename_held_out_columns(row), progress.step)
            self._save_last_checkpoint()
            self._write_epoch_files(self.directory)
        self._log(self._format_epoch(row))

    def _write_epoch_files(self, directory: RunDirectory) -> None:
        """Write best.pt, metrics.csv and curves.png, if the run is at the end of an epoch."""
        history = self.progress.history
        is_mid_epoch = self.progress.clip_count > 0
        if not history or is_mid_epoch:
            return
        if self.progress.find_best_epoch() == len(history):
            self._create_checkpoint().save(directory.best_checkpoint_path)
        directory.write_history([self._rename_held_out_columns(row) for row in history])

    def _save_last_checkpoint(self) -> None:
        if not self.directory:
            return
        state: ResumeState = {
            "progress": self.progress.to_dict(),
            "optimiser": self.stepper.optimiser.state_dict(),
            "scaler": self.stepper.scaler.state_dict(),
            "loader": self.loader.state_dict(),
            "fresh_head": self._has_new_head,
        }
        if self.stepper.weight_average:
            state["training_weights"] = dict(self.stepper.model.state_dict())
        self._create_checkpoint(state).save(self.directory.last_checkpoint_path)

    def _create_checkpoint(self, resume_state: ResumeState | None = None) -> Checkpoint:
        self.validate_weights()
        return Checkpoint(
            config=redact_config(self.config),
            classes=self.dataset.classes,
            data=self.data_summary,
            trained_on=self.trained_on,
            epoch=len(self.progress.history),
            state_dict=dict(self.stepper.evaluation_model.state_dict()),
            resume=resume_state,
            selected_on=None if resume_state else self.list_selection_records(),
            footage=self.footage,
        )

    def _rename_held_out_columns(self, row: EpochRow) -> EpochRow:
        """`held_out_loss` becomes `val_loss`, or `test_loss` for a protocol with no `val` split."""
        if not self.held_out_splits:
            return row
        return {key.replace("held_out", self.held_out_splits[0]): value for key, value in row.items()}

    def _format_epoch(self, row: EpochRow) -> str:
        parts = [f"train loss {row['train_loss']:.3f}, top-1 {row['train_top1']:.1%}"]
        if self.scored_splits:
            parts.append(f"{self.held_out_splits[0]} loss {row['held_out_loss']:.3f}, top-1 {row['held_out_top1']:.1%}")
        parts.append(f"{row['seconds']:,.0f} s, {row['waiting']:.0%} of it waiting for data")
        return f"Epoch {row['epoch']}/{self.config.epochs}: {'; '.join(parts)}"

    def _log(self, message: str) -> None:
        if self._show_progress:
            print_lines([message])


def _validate_batch_size(config: Config, world_size: int) -> None:
    part_count = world_size * config.accumulate
    if config.batch_size % part_count:
        raise UsageError(
            f"batch_size is {config.batch_size}, the total over ranks. It must be a multiple of "
            f"{part_count}: the number of ranks times accumulate."
        )


def _seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout then depends only on these arguments, so that there is no random state to save."""
    (step_seed,) = np.random.SeedSequence([seed, step, rank]).generate_state(1)
    torch.manual_seed(int(step_seed))


def _create_divergence_error(step: int) -> UsageError:
    return UsageError(
        f"Training diverged at step {step + 1:,}: the loss or the weights are not finite. The checkpoints precede "
        "that step. Start again in another output directory, with a lower lr or with clip_gradient=20."
    )
