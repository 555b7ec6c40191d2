"""OpenVINO with a stream for each core: fp32, bf16, and int8 from NNCF with SmoothQuant."""

import queue
import warnings
from functools import partial
from pathlib import Path

import openvino
import torch

from benchmarks.engines.exportable import Exportable, example_inputs
from benchmarks.engines.task import Task, padded
from worker.engines.packed import has_fast_bf16
from worker.engines.protocol import EngineUnavailableError
from worker.models.scores import Logits
from worker.models.tokens import TokenBatch

_FILE = "model.xml"


class OpenVino:
    compiles_each_shape = True

    def __init__(self, task: Task, precision: str) -> None:
        if precision == "bf16" and not has_fast_bf16():
            raise EngineUnavailableError("it needs a CPU with bf16 instructions")
        folder = task.converted("openvino-fp32", "openvino", partial(_convert, task))
        config = {"NUM_STREAMS": task.threads, "INFERENCE_NUM_THREADS": task.threads}
        config |= {"PERFORMANCE_HINT": "THROUGHPUT", "ENABLE_CPU_PINNING": False}
        if precision == "int8":
            folder = task.converted("openvino-int8", "nncf", partial(_quantize, task, folder))
        else:
            config["INFERENCE_PRECISION_HINT"] = {"fp32": "f32", "bf16": "bf16"}[precision]
        compiled = openvino.Core().compile_model(folder / _FILE, "CPU", config)
        self.traits = task.peer_traits()
        self.requests = queue.SimpleQueue()
        for _ in range(task.threads):
            self.requests.put(compiled.create_infer_request())
        self.run(task.calibration.take([0]))  # two first calls at once deadlock in its bindings

    def run(self, batch: TokenBatch) -> Logits:
        request = self.requests.get()
        try:
            request.start_async(padded(batch))
            request.wait()
            return request.get_output_tensor().data.copy()
        finally:
            self.requests.put(request)


def _convert(task: Task, folder: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        module = Exportable(task.model.weights, sdpa=True)
        inputs, free = example_inputs(), torch.export.Dim.AUTO
        shapes = dict.fromkeys(inputs, (free, free))
        program = torch.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes)
        model = openvino.convert_model(program)
    model.reshape({name: [-1, -1] for name in inputs})
    openvino.save_model(model, folder / _FILE, compress_to_fp16=False)


def _quantize(task: Task, source: Path, folder: Path) -> None:
    import nncf

    model = nncf.quantize(
        openvino.Core().read_model(source / _FILE),
        nncf.Dataset([padded(task.calibration.take([n])) for n in range(len(task.calibration))]),
        model_type=nncf.ModelType.TRANSFORMER,  # which turns SmoothQuant on
        subset_size=len(task.calibration),
    )
    openvino.save_model(model, folder / _FILE, compress_to_fp16=False)
