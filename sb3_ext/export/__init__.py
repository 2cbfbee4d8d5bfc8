"""Takes a trained policy out of Python."""

from sb3_ext.export.onnx_file import export_onnx

__all__ = ["export_onnx"]
