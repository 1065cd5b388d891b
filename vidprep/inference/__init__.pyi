from .input_spec import InputSpec as InputSpec
from .model import Model as Model
from .model import TrainingData as TrainingData
from .model import load_model as load_model
