"""What a trained model expects as input. Importing this package imports no torch."""

from vidprep.inference.input_spec import InputSpec

__all__ = ["InputSpec"]
