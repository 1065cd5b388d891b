"""One training step. Nothing in it reads a device tensor on the host, so the host can queue steps ahead of a GPU."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vidprep.errors import UsageError
from vidprep.trainer.batch_norm import CpuSyncBatchNorm, convert_to_sync_batch_norm
from vidprep.trainer.config import Config
from vidprep.trainer.distributed import DistributedContext
from vidprep.trainer.models.network import SegmentNetwork
from vidprep.trainer.optimiser import (
    choose_compute_dtype,
    choose_input_dtype,
    create_optimiser,
    list_frozen_batch_norms,
)
from vidprep.trainer.torch_flags import set_cudnn_benchmark
from vidprep.trainer.weight_average import WeightAverage

# A CUDA graph keeps its activations allocated during validation. Steps that use more than this fraction of the GPU's
# memory are not captured: they are long enough to hide their kernel launches.
_MAX_GRAPH_MEMORY_FRACTION = 0.4


class _CapturedPass(NamedTuple):
    """A forward and backward pass as a CUDA graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    video: Tensor
    labels: Tensor
    totals: Tensor


class Stepper:
    """A model with its optimiser, gradient scaler and data-parallel wrapper."""

    def __init__(
        self, model: nn.Module, config: Config, distributed: DistributedContext, has_new_head: bool = True
    ) -> None:
        is_distributed = distributed.world_size > 1
        is_cuda = distributed.device.type == "cuda"
        if is_distributed and is_cuda:
            model = convert_to_sync_batch_norm(model)
        self.model = model.to(distributed.device)
        self.weight_average = WeightAverage(self.model, config.ema_decay) if config.ema_decay else None
        self.optimiser = create_optimiser(model, config, has_new_head, fused=is_cuda)
        self.dtype = choose_compute_dtype(config, distributed.device)
        self.scaler = torch.amp.GradScaler(distributed.device.type, enabled=self.dtype == torch.float16)
        self._ddp = DistributedDataParallel(model, gradient_as_bucket_view=True) if is_distributed else None
        self._forward: Any = torch.compile(self._ddp or model) if config.compile else self._ddp or model
        self._batch_norm_context: Any = CpuSyncBatchNorm if is_distributed and not is_cuda else nullcontext
        self._captured: _CapturedPass | None = None
        # A tensor, so that a CUDA graph reads each step's value.
        self._mixup_weight = torch.zeros((), device=distributed.device)
        self._config = config
        self._distributed = distributed

    @property
    def evaluation_model(self) -> nn.Module:
        """The weights that are scored and saved."""
        return self.weight_average.model if self.weight_average else self.model

    @property
    def uses_cuda_graph(self) -> bool:
        return self._captured is not None

    def set_train_mode(self) -> None:
        self.model.train()
        for batch_norm in list_frozen_batch_norms(self.model, self._config):
            batch_norm.eval()

    def capture_cuda_graph(self) -> None:
        """Record the forward and backward pass, if that is safe, so that each later step is one launch.

        A custom network is never captured, because a graph would freeze its Python control flow. Call this
        while no loader is running: CUDA calls from other threads can invalidate a capture.
        """
        config = self._config
        device = self._distributed.device
        if device.type != "cuda" or self._ddp or not isinstance(self.model, SegmentNetwork):
            return
        self.set_train_mode()
        frame_count, channel_count, height, width = config.create_input_spec(classes=()).view_shape
        shape = (config.batch_size, frame_count, height, width, channel_count)
        video = torch.randn(shape, dtype=choose_input_dtype(config, device), device=device).movedim(-1, 2)
        labels = torch.zeros(config.batch_size, dtype=torch.int64, device=device)

        # A warm-up pass runs cuDNN's benchmark and torch.compile. It must leave batch norm's statistics unchanged.
        saved_buffers = [buffer.clone() for buffer in self.model.buffers()]
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            self._run_forward_backward(video, labels)
            torch.cuda.reset_peak_memory_stats(device)  # The benchmark's workspaces are not part of a step.
            self._run_forward_backward(video, labels)
            for buffer, saved_buffer in zip(self.model.buffers(), saved_buffers, strict=True):
                buffer.copy_(saved_buffer)
        stream.synchronize()
        self.optimiser.zero_grad()

        total_memory = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.max_memory_allocated(device) > _MAX_GRAPH_MEMORY_FRACTION * total_memory:
            torch.cuda.empty_cache()  # Blocks that are cached for `stream` cannot serve the current stream.
            return
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            totals = self._run_forward_backward(video, labels)
        self._captured = _CapturedPass(graph, video, labels, totals)

    def run_step(self, video: Tensor, labels: Tensor, learning_rate: float) -> Tensor:
        """Update the weights. Returns this rank's [summed loss, correct count, gradient norm], on the device."""
        if self._config.mixup:
            weight = float(torch.distributions.Beta(self._config.mixup, self._config.mixup).sample())
            self._mixup_weight.fill_(min(weight, 1 - weight))  # A clip's own label then has the larger weight.
        if self._captured:
            self._captured.video.copy_(video)
            self._captured.labels.copy_(labels)
            self._captured.graph.replay()
            totals = self._captured.totals.clone()
        else:
            totals = self._run_forward_backward(video, labels)
        self.scaler.unscale_(self.optimiser)
        max_norm = self._config.clip_gradient or math.inf
        gradient_norm = nn.utils.clip_grad_norm_(self.model.parameters(), max_norm, foreach=True)
        if not self.scaler.is_enabled():  # A scaler expects some gradients to overflow, and skips those steps.
            totals[2] = gradient_norm
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate * group["lr_factor"]
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return totals

    def _compute_logits(self, video: Tensor) -> Tensor:
        try:
            logits: Tensor = self._forward(video)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise UsageError(
                f"Batch norm needs more than one value for each channel, but a pass of {list(video.shape)} gives it "
                "one. Increase batch_size, segments or size."
            ) from error
        return logits

    def _compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self._config.label_smoothing
        return nn.functional.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=smoothing)

    def _run_forward_backward(self, video: Tensor, labels: Tensor) -> Tensor:
        self.optimiser.zero_grad()
        part_count = self._config.accumulate
        totals = torch.zeros(3, device=video.device)
        if self._config.mixup:  # Each clip is blended with the one before it.
            video = video.lerp(video.roll(1, 0), self._mixup_weight.to(video.dtype))
        for part_index in range(part_count):
            # With a stride, the clips that share batch norm statistics are the same for any number of ranks.
            part_video = video[part_index::part_count]
            part_labels = labels[part_index::part_count]
            if not isinstance(self.model, SegmentNetwork):
                part_video = part_video.contiguous()
            is_last_part = part_index == part_count - 1
            with self._ddp.no_sync() if self._ddp and not is_last_part else nullcontext(), set_cudnn_benchmark(True):
                # CUDA graphs do not support autocast's cache of cast weights.
                is_mixed = self.dtype != torch.float32
                autocast = torch.autocast(video.device.type, self.dtype, enabled=is_mixed, cache_enabled=False)
                with autocast, self._batch_norm_context():
                    logits = self._compute_logits(part_video)
                loss = self._compute_loss(logits, part_labels)
                if self._config.mixup:
                    blended_labels = labels.roll(1)[part_index::part_count]
                    loss = loss.lerp(self._compute_loss(logits, blended_labels), self._mixup_weight)
                self.scaler.scale(loss / len(labels)).backward()
            totals[:2] += torch.stack([loss.detach(), (logits.argmax(1) == part_labels).sum()])
        return totals
