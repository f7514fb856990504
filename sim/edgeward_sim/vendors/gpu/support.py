"""The operators that each simulated provider takes. The lists are the simulator's own, shorter than the vendors'."""

from edgeward_sim.vendors.gpu.devices import MIGRAPHX, VITISAI

# With what ONNX Runtime fuses them into on the CPU, where they really run.
_CONVOLUTIONAL = """
    Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose DepthToSpace DequantizeLinear Flatten Gemm
    GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish LeakyRelu MatMul MaxPool Mul Pad PRelu QuantizeLinear
    ReduceMean Relu Reshape Resize Sigmoid Slice SpaceToDepth Split Squeeze Sub Transpose Unsqueeze Upsample
    FusedConv FusedGemm FusedMatMul NhwcFusedConv NhwcMaxPool QGemm QLinearAdd QLinearAveragePool QLinearConcat
    QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu QLinearMatMul QLinearMul QLinearSigmoid QuickGelu
    ReorderInput ReorderOutput
"""
_GENERAL = """
    Abs And ArgMax ArgMin Cast Ceil ConstantOfShape ConvInteger Cos CumSum Div DynamicQuantizeLinear Einsum Elu Equal
    Erf Exp Expand Floor Gather GatherElements GatherND Gelu Greater GRU Identity InstanceNormalization
    LayerNormalization Less Log LogSoftmax LSTM MatMulInteger Max Min Neg Not Or Pow Range Reciprocal ReduceL2 ReduceMax
    ReduceMin ReduceSum ScatterND Shape Sin Softmax Softplus Sqrt Sum Tanh Tile TopK Where
    Attention BiasGelu DynamicQuantizeMatMul EmbedLayerNormalization FastGelu MatMulIntegerToFloat QLinearSoftmax
    SkipLayerNormalization
"""

SUPPORTED = {VITISAI: frozenset(_CONVOLUTIONAL.split()), MIGRAPHX: frozenset((_CONVOLUTIONAL + _GENERAL).split())}
