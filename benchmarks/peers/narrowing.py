"""The peers' models in int8 and bfloat16. Like fastdt's, they need no calibration data."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def onnx_int8(exported: bytes) -> bytes:
    """ONNX Runtime's dynamic quantisation. Convolutions are faster left in float32."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load_from_string(exported)
    del model.graph.value_info[:]  # The quantiser transposes weights, and leaves their old shapes.
    factors = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    # It cannot run a stack of matrices that has a scale for each channel.
    per_channel = all(len(x.dims) == 2 for x in model.graph.initializer if x.name in factors)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "int8.onnx")
        # Without VNNI, its sums saturate unless the weights have 7 bits. The speed is the same.
        quantize_dynamic(model, file, ["MatMul"], per_channel=per_channel, reduce_range=True)
        return file.read_bytes()


def openvino_int8(model: Any) -> Any:
    """Weights in the form of NNCF's default compression: uint8, with a scale and zero a channel.

    Where the processor has VNNI, OpenVINO then quantises the activations as it runs.
    """
    from openvino import opset13, passes

    model, manager = model.clone(), passes.Manager()
    manager.register_pass(passes.ConstantFolding())  # of sliced and transposed weights
    manager.run_passes(model)
    for product in (op for op in model.get_ops() if op.get_type_name() == "MatMul"):
        source = product.input_value(1).get_node()
        if source.get_type_name() != "Constant" or source.data.ndim != 2:
            continue
        weight = source.data if product.get_attributes()["transpose_b"] else source.data.T
        scale = np.abs(weight).max(1, keepdims=True) / 127
        levels, zeros = (
            opset13.convert(opset13.constant(np.ascontiguousarray(x + 128, np.uint8)), np.float32)
            for x in (np.rint(weight / scale), np.zeros_like(scale))
        )
        restored = opset13.multiply(opset13.subtract(levels, zeros), scale)
        narrow = opset13.matmul(product.input_value(0), restored, False, True)
        product.output(0).replace(narrow.output(0))
    return model


@cache
def openvino_core() -> Any:
    """One `Core` for the whole process, which keeps OpenVINO's CPU plugin loaded.

    The plugin installs its own signal stack, so Ctrl-C can crash the process once it is unloaded.
    """
    import openvino

    return openvino.Core()


def openvino_has_bfloat16() -> bool:
    return "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def torch_has_bfloat16() -> bool:
    """Elsewhere PyTorch emulates it, several times slower than float32."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


class InBfloat16(nn.Module):
    """Converts a module's weights in place. Its inputs and outputs stay in float32."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module.bfloat16()

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        outputs = self.module(*(x.bfloat16() if x.is_floating_point() else x for x in inputs))
        return [x.float() for x in outputs]
