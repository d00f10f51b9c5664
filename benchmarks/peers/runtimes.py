"""The runtimes that a user could pick instead, each set up to be as fast as it can."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from benchmarks.harness import Contender
from benchmarks.peers import narrowing
from benchmarks.peers.trimmed import Graph, Trimmed, window_inputs
from benchmarks.workloads import Recipe
from fastdt.checkpoint import Checkpoint
from fastdt.spec import ModelSpec

Graphs = dict[Contender, Graph]


def transformers_config(sizes: ModelSpec | Recipe, **options: Any) -> Any:
    """The KV cache is off, since no caller would use it."""
    from transformers import DecisionTransformerConfig

    unused = {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
    return DecisionTransformerConfig(
        n_layer=sizes.n_layers, n_head=sizes.n_heads, **unused, **options
    )


class TransformersBackbone(Trimmed):
    """transformers' Decision Transformer blocks, without its padding mask and its unused heads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import DecisionTransformerGPT2Model

        super().__init__(checkpoint)
        spec = self.spec
        config = transformers_config(
            spec,
            hidden_size=spec.width,
            n_positions=3 * spec.context,
            activation_function=spec.activation,
        )
        self.backbone = DecisionTransformerGPT2Model(config).requires_grad_(False).eval()
        self.backbone.wpe.weight.zero_()
        self.backbone.ln_f = self.model.final_norm
        for theirs, ours in zip(self.backbone.h, self.model.blocks, strict=True):
            theirs.ln_1, theirs.ln_2 = ours.attention_norm, ours.mlp_norm
            pairs = {
                theirs.attn.c_attn: ours.qkv,
                theirs.attn.c_proj: ours.attention_out,
                theirs.mlp.c_fc: ours.mlp_in,
                theirs.mlp.c_proj: ours.mlp_out,
            }
            for conv1d, linear in pairs.items():
                conv1d.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})

    def transform(self, x: Tensor) -> Tensor:
        return self.backbone(inputs_embeds=x).last_hidden_state[:, -1]


def torch_graph(module: Callable[..., Sequence[Tensor]], threads: int) -> Graph:
    @torch.inference_mode()
    def run(inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return [output.numpy() for output in module(*map(torch.from_numpy, inputs))]

    return run


def onnx_runtime_graph(exported: bytes, threads: int) -> Graph:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])
    used = [(entry.name, int(entry.name.removeprefix("input"))) for entry in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[index] for name, index in used})


def openvino_model(exported: torch.export.ExportedProgram | bytes) -> Any:
    """From PyTorch's own graph, or from an ONNX file's bytes."""
    import openvino

    if isinstance(exported, bytes):
        return narrowing.openvino_core().read_model(exported)
    model = openvino.convert_model(exported)  # It leaves the shapes open, which is slower.
    values = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    model.reshape(dict(enumerate(list(x.shape) for x in values[-len(model.inputs) :])))
    return model


def openvino_graph(model: Any, threads: int, precision: str = "float32") -> Graph:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread for every contender
    }
    request = narrowing.openvino_core().compile_model(model, "CPU", settings).create_infer_request()
    outputs = [request.get_output_tensor(i).data for i in range(2)]
    bound = False

    def run(inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        nonlocal bound
        if not bound:  # the loop always passes the same arrays
            for i, array in enumerate(inputs):
                request.set_input_tensor(i, openvino.Tensor(array, shared_memory=True))
            bound = True
        request.infer(share_outputs=True)
        return outputs

    return run


def _openvino_graphs(model: Any, origin: str, cores: int, narrow: bool) -> Graphs:
    models = {"float32": model}
    if narrow:
        models["int8"] = narrowing.openvino_int8(model)
        if narrowing.openvino_has_bfloat16():
            models["bfloat16"] = model
    return {
        Contender("OpenVINO", f"threads={n}{origin}", precision): openvino_graph(each, n, precision)
        for precision, each in models.items()
        for n in range(1, cores + 1)
    }


def exported_graphs(
    module: nn.Module, example: tuple[Tensor, ...], cores: int, narrow: bool = False
) -> Graphs:
    """ONNX Runtime and OpenVINO on each number of threads. `narrow` adds int8 and bfloat16."""
    names = [f"input{i}" for i in range(len(example))]
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(module, example)
        converted = torch.onnx.export(program, input_names=names, verbose=False)
        files = {"float32": converted.model_proto.SerializeToString()}
        if narrow:
            files["int8"] = narrowing.onnx_int8(files["float32"])
        return (
            {
                Contender("ONNX Runtime", f"threads={n}", precision): onnx_runtime_graph(file, n)
                for precision, file in files.items()
                for n in range(1, cores + 1)
            }
            | _openvino_graphs(openvino_model(program), "", cores, narrow)
            | _openvino_graphs(openvino_model(files["float32"]), ", from ONNX", cores, narrow)
        )


def window_graphs(checkpoint: Checkpoint, num_envs: int | None, cores: int) -> Graphs:
    """Every set-up that might be a runtime's fastest, in every precision that it has here."""
    example = tuple(map(torch.from_numpy, window_inputs(checkpoint, num_envs)))
    graphs = exported_graphs(Trimmed(checkpoint, fused_attention=False), example, cores, True)
    fused, backbone = Trimmed(checkpoint), TransformersBackbone(checkpoint)
    modules: dict[str, nn.Module] = {"float32": fused}
    if narrowing.torch_has_bfloat16():
        modules["bfloat16"] = narrowing.InBfloat16(Trimmed(checkpoint))
    with warnings.catch_warnings(action="ignore"):
        model = openvino_model(torch.export.export(fused, example))
        graphs |= _openvino_graphs(model, ", fused attention", cores, narrow=True)
    torch.compiler.reset()
    for threads in range(1, cores + 1):
        setup, options = f"threads={threads}", {"freezing": True, "cpp_wrapper": True}
        graphs[Contender("transformers", setup)] = torch_graph(backbone, threads)
        for precision, module in modules.items():
            compiled = torch.compile(module, dynamic=False, options=options)
            graphs[Contender("torch.compile", setup, precision)] = torch_graph(compiled, threads)
    return graphs
