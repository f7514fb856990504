"""`vart` and `xir` for a simulated board. They run the ONNX model in int8, never an .xmodel's machine code."""
