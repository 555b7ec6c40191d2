"""ONNX Runtime, after its transformer optimiser, in fp32 and in dynamic int8."""

import warnings
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.engines.exportable import Exportable, example_inputs
from benchmarks.engines.task import Task, padded
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch

_FILE = "model.onnx"


class OnnxRuntime:
    def __init__(self, task: Task, precision: str) -> None:
        folder = task.converted("onnx-fp32", "onnxruntime", partial(_export, task))
        if precision == "int8":
            folder = task.converted("onnx-int8", "onnxruntime", partial(_quantize, folder))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(
            folder / _FILE, options, providers=["CPUExecutionProvider"]
        )
        self.traits = task.peer_traits()

    def run(self, batch: TokenBatch) -> Logits:
        return self.session.run(None, padded(batch))[0]


def _export(task: Task, folder: Path) -> None:
    encoder, inputs, path = task.model.weights.encoder, example_inputs(), str(folder / _FILE)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Exportable(task.model.weights, sdpa=False),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_axes={name: {0: "batch", 1: "length"} for name in inputs},
            opset_version=17,
            dynamo=False,
        )
    optimised = optimize_model(path, "bert", encoder.attention_heads, encoder.hidden_size)
    if optimised.get_fused_operator_statistics()["Attention"] != len(encoder.layers):
        raise RuntimeError("ONNX Runtime did not fuse attention, so it would not be at its best.")
    optimised.save_model_to_file(path)


def _quantize(source: Path, folder: Path) -> None:
    # Without VNNI, sums of full-range 8-bit products saturate.
    quantize_dynamic(
        source / _FILE,
        folder / _FILE,
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        reduce_range=not torch.cpu._is_vnni_supported(),
        weight_type=QuantType.QInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
