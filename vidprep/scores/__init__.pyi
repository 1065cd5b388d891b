from .intervals import compute_accuracy_interval as compute_accuracy_interval
from .metrics import Metrics as Metrics
from .metrics import compute_metrics as compute_metrics
from .split_scores import SplitScores as SplitScores
from .split_scores import concatenate_scores as concatenate_scores
from .split_scores import read_scores as read_scores
