"""ONNX Runtime's MIGraphX and Vitis AI providers for a simulated board. They compute on the CPU."""
