"""The paper's network as an ONNX graph, on ONNX Runtime and OpenVINO.

The graph is unrolled, and omits the product with the zero initial state.
"""

import functools
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from peer_worker import TOP_K, Backend, count_layers

INT4_BLOCK_SIZE = 128  # weights per scale; 32 and 64 are slower
STARTUP_CODE = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession({path!r}, options, ["CPUExecutionProvider"])
session.run(None, dict(windows=numpy.zeros((1, {step_count}), "int64")))
"""


def build_graph(arrays, step_count):
    """Return an ONNX model. A matrix is int4 if `arrays` has its scales, and float32 otherwise."""
    constants, nodes = arrays | {"k": np.array([TOP_K]), "axis": np.array([0])}, []

    def add_node(operator, *inputs, output_count=1, **attributes):
        outputs = [f"t{len(nodes)}_{index}" for index in range(output_count)]
        nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs if output_count > 1 else outputs[0]

    def add_matmul(source, name):
        weights = arrays[f"{name}.weight"]
        if f"{name}.scale" not in arrays:
            constants[f"{name}.transposed"] = np.ascontiguousarray(weights.T)
            return add_node("MatMul", source, f"{name}.transposed")
        output_size, input_size = weights.shape
        padded = (np.pad(weights, ((0, 0), (0, -input_size % INT4_BLOCK_SIZE))) + 8).view(np.uint8)
        packed = padded[:, ::2] | padded[:, 1::2] << 4
        constants[f"{name}.packed"] = packed.reshape(output_size, -1, INT4_BLOCK_SIZE // 2)
        block_count = padded.shape[1] // INT4_BLOCK_SIZE
        constants[f"{name}.block_scales"] = arrays[f"{name}.scale"].repeat(block_count)
        sizes = {"K": input_size, "N": output_size, "bits": 4, "block_size": INT4_BLOCK_SIZE}
        inputs = source, f"{name}.packed", f"{name}.block_scales"
        # accuracy_level=4 quantizes the activations to int8, as our kernel does.
        return add_node("MatMulNBits", *inputs, domain="com.microsoft", accuracy_level=4, **sizes)

    def add_linear(source, name):
        return add_node("Add", add_matmul(source, name), f"{name}.bias")

    sequence = add_node("Gather", "embedding", add_node("Transpose", "windows"))  # time-major
    layer_count = count_layers(arrays)
    for layer in range(layer_count):
        projected, states = add_linear(sequence, f"layer{layer}.input"), []
        for step in range(step_count):
            constants[f"step{step}"] = np.array(step)
            total = add_node("Gather", projected, f"step{step}")
            if states:
                total = add_node("Add", total, add_matmul(states[-1], f"layer{layer}.recurrent"))
            states.append(add_node("Tanh", total))
        if layer + 1 < layer_count:
            expanded = [add_node("Unsqueeze", state, "axis") for state in states]
            sequence = add_node("Concat", *expanded, axis=0)
    softmax = add_node("Softmax", add_linear(states[-1], "head"))
    probabilities, top_indices = add_node("TopK", softmax, "k", output_count=2)
    input_names = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "paper",
        [helper.make_tensor_value_info("windows", TensorProto.INT64, ["n", step_count])],
        [
            helper.make_tensor_value_info(top_indices, TensorProto.INT64, ["n", TOP_K]),
            helper.make_tensor_value_info(probabilities, TensorProto.FLOAT, ["n", TOP_K]),
        ],
        [numpy_helper.from_array(constants[name], name) for name in constants.keys() & input_names],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def write_model(arrays, step_count, output_directory, precision, reduce_range):
    """Write the ONNX file and return its path.

    `reduce_range` quantizes int8 weights to 7 bits. Without it, products saturate on x86 CPUs
    that lack VNNI.
    """
    path = str(output_directory / "model.onnx")
    onnx.save(build_graph(arrays, step_count), path)
    if precision != "int8":
        return path
    from onnxruntime.quantization import quantize_dynamic

    int8_path = str(output_directory / "int8.onnx")
    quantize_dynamic(path, int8_path, ["MatMul"], per_channel=True, reduce_range=reduce_range)
    return int8_path


def create_onnxruntime_backend(arrays, step_count, output_directory, precision, reduce_range=False):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    path = write_model(arrays, step_count, output_directory, precision, reduce_range)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return Backend(
        lambda indices: session.run(None, {"windows": indices}),
        onnxruntime.__version__,
        STARTUP_CODE.format(path=path, step_count=step_count),
        path,
    )


def create_openvino_backend(arrays, step_count, output_directory, precision):
    # `import openvino` also imports its model converter, which sends telemetry. Block both.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino

    path = write_model(arrays, step_count, output_directory, precision, reduce_range=True)
    core = openvino.Core()
    config = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "ENABLE_CPU_PINNING": False,
    }

    @functools.cache
    def create_request(batch_size):  # static shapes are faster than dynamic ones
        model = core.read_model(path)
        model.reshape([batch_size, step_count])
        return core.compile_model(model, "CPU", config).create_infer_request()

    def run_batch(indices):
        request = create_request(len(indices))
        request.infer([indices], share_inputs=True, share_outputs=True)
        return [tensor.data for tensor in request.output_tensors]

    return Backend(run_batch, openvino.__version__.split("-")[0])
