"""int8 and fp16 forms of an ONNX model."""
