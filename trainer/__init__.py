"""Models, the training loop, evaluation and prediction."""

from vidprep.inference import VideoPrediction, predict_videos
from vidprep.scores import Metrics
from vidprep.trainer.checkpoint import Checkpoint, load_checkpoint
from vidprep.trainer.compare import ComparisonRow, compare_runs
from vidprep.trainer.config import Config
from vidprep.trainer.evaluate import EvaluationResults, evaluate_checkpoint
from vidprep.trainer.exporting import Int8Comparison, ModelExport, export_model
from vidprep.trainer.models import MODELS, create_model
from vidprep.trainer.results import TrainingResults
from vidprep.trainer.train import train_model

__all__ = [
    "MODELS",
    "Checkpoint",
    "ComparisonRow",
    "Config",
    "EvaluationResults",
    "Int8Comparison",
    "Metrics",
    "ModelExport",
    "TrainingResults",
    "VideoPrediction",
    "compare_runs",
    "create_model",
    "evaluate_checkpoint",
    "export_model",
    "load_checkpoint",
    "predict_videos",
    "train_model",
]
