"""Convert a checkpoint to an .onnx file, in float32 or int8."""

from vidprep.trainer.exporting.export import ModelExport, export_model
from vidprep.trainer.exporting.int8_data import Int8Comparison

__all__ = ["Int8Comparison", "ModelExport", "export_model"]
