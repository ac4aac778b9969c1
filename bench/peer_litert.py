"""The paper's network on LiteRT, whose default CPU delegate is XNNPACK.

The flatbuffer is written directly, because the converter needs TensorFlow. Quantized layers have
per-channel weight scales and dynamically quantized activations, as in our kernel.
"""

import functools
import importlib.metadata

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.cpu_options import CpuOptions
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.options import Options
from peer_worker import TOP_K, Backend, count_layers

HIDDEN_ALIGNMENT = 8  # int4 rows must fill whole bytes, and aligned rows are faster
FULLY_CONNECTED_VERSION = 12  # supports per-channel scales with float activations
STARTUP_CODE = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter({path!r}, num_threads=1)
interpreter.allocate_tensors()
interpreter.set_tensor(0, numpy.zeros({step_count}, "int32"))
interpreter.invoke()
"""


def quantize_to_int8(arrays):
    """Return `arrays` with per-channel int8 weights in the layers that our kernel quantizes."""
    quantized = dict(arrays)
    for name, weights in arrays.items():
        if name.endswith(".weight") and name != "layer0.input.weight":
            scales = np.maximum(np.abs(weights).max(axis=1), 1e-12) / 127
            quantized[name] = np.rint(weights / scales[:, None]).astype(np.int8)
            quantized[name.replace("weight", "scale")] = scales
    return quantized


def pad_hidden_size(arrays):
    """Return `arrays` with inactive hidden units appended, up to a multiple of HIDDEN_ALIGNMENT."""
    extra_count, padded = -arrays["head.weight"].shape[1] % HIDDEN_ALIGNMENT, {}
    for name, array in arrays.items():
        widths = [(0, extra_count if name.startswith("layer") else 0)]
        if array.ndim == 2:
            widths.append((0, 0 if name in ("embedding", "layer0.input.weight") else extra_count))
        padded[name] = np.pad(array, widths, constant_values=int(name.endswith("scale")))
    return padded


class GraphBuilder:
    """Accumulates the tensors and operators of one subgraph. Tensors are identified by index."""

    def __init__(self, arrays, precision):
        self.arrays, self.precision = arrays, precision
        self.tensors, self.operators, self.buffers = [], [], [tflite.BufferT()]
        self.opcode_indices, self.parameter_indices = {}, {}

    def add_variable(self, shape, type_name="FLOAT32"):
        index, tensor_type = len(self.tensors), getattr(tflite.TensorType, type_name)
        self.tensors.append(tflite.TensorT(shape=list(shape), type=tensor_type, name=str(index)))
        return index

    def add_constant(self, array, scales=None):
        is_int4 = scales is not None and self.precision == "int4"
        index = self.add_variable(array.shape, "INT4" if is_int4 else array.dtype.name.upper())
        data = array.ravel().view(np.uint8)
        if is_int4:  # signed nibbles, with the even element in the low bits
            data = data[0::2] & 0x0F | data[1::2] << 4
        self.tensors[index].buffer = len(self.buffers)
        self.buffers.append(tflite.BufferT(data=data))
        if scales is not None:
            self.tensors[index].quantization = tflite.QuantizationParametersT(
                scale=scales.astype(np.float32), zeroPoint=np.zeros(len(scales), np.int64)
            )
        return index

    def add_parameter(self, name):
        """Return the index of `arrays[name]`, or -1, which marks an omitted optional input."""
        if name in self.arrays and name not in self.parameter_indices:
            scales = self.arrays.get(name.removesuffix(".weight") + ".scale")
            self.parameter_indices[name] = self.add_constant(self.arrays[name], scales)
        return self.parameter_indices.get(name, -1)

    def add_operator(self, name, inputs, output_shape, options=None):
        """Append the builtin operator `name`, and return the index of its first output."""
        operator = tflite.OperatorT(inputs=inputs, outputs=[self.add_variable(output_shape)])
        operator.opcodeIndex = self.opcode_indices.setdefault(name, len(self.opcode_indices))
        if options is not None:
            options_name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(tflite.BuiltinOptions, options_name)
            operator.builtinOptions = options
        self.operators.append(operator)
        return operator.outputs[0]

    def add_linear(self, source, name):
        inputs = [source, self.add_parameter(f"{name}.weight"), self.add_parameter(f"{name}.bias")]
        shape = self.tensors[source].shape[0], len(self.arrays[f"{name}.weight"])
        return self.add_operator("FULLY_CONNECTED", inputs, shape, tflite.FullyConnectedOptionsT())

    def serialize_model(self, inputs, outputs):
        opcodes = []
        for name in self.opcode_indices:
            code = getattr(tflite.BuiltinOperator, name)
            opcodes.append(tflite.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
            opcodes[-1].version = FULLY_CONNECTED_VERSION if name == "FULLY_CONNECTED" else 1
        subgraph = tflite.SubGraphT(self.tensors, inputs, outputs, self.operators)
        model = tflite.ModelT(3, opcodes, [subgraph], buffers=self.buffers)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def build_model(arrays, precision, step_count, batch_size):
    """Return the unrolled network as a .tflite file, whose tensor 0 is the time-major input."""
    graph, row_count = GraphBuilder(arrays, precision), step_count * batch_size
    location_count, hidden_size = arrays["head.weight"].shape
    state_shape, layer_count = (batch_size, hidden_size), count_layers(arrays)
    indices = graph.add_variable([row_count], "INT32")
    inputs = [graph.add_parameter("embedding"), indices]
    shape = row_count, arrays["embedding"].shape[1]
    sequence = graph.add_operator("GATHER", inputs, shape, tflite.GatherOptionsT())
    for layer in range(layer_count):
        projected, states = graph.add_linear(sequence, f"layer{layer}.input"), []
        for offset in range(0, row_count, batch_size):
            bounds = map(graph.add_constant, np.array([(offset, 0), state_shape], np.int32))
            total = graph.add_operator("SLICE", [projected, *bounds], state_shape)
            if states:  # the initial state is zero
                inputs = [total, graph.add_linear(states[-1], f"layer{layer}.recurrent")]
                total = graph.add_operator("ADD", inputs, state_shape, tflite.AddOptionsT())
            states.append(graph.add_operator("TANH", [total], state_shape))
        if layer + 1 < layer_count:
            shape, options = (row_count, hidden_size), tflite.ConcatenationOptionsT()
            sequence = graph.add_operator("CONCATENATION", states, shape, options)
    logits, shape = graph.add_linear(states[-1], "head"), (batch_size, location_count)
    softmax = graph.add_operator("SOFTMAX", [logits], shape, tflite.SoftmaxOptionsT(beta=1.0))
    inputs = [softmax, graph.add_constant(np.array(TOP_K, np.int32))]
    probabilities = graph.add_operator("TOPK_V2", inputs, (batch_size, TOP_K))
    top_indices = graph.add_variable((batch_size, TOP_K), "INT32")
    graph.operators[-1].outputs.append(top_indices)
    return graph.serialize_model([indices], [top_indices, probabilities])


def load_interpreter(path, batch_size):
    """Return a function from time-major int32 indices to (top indices, probabilities)."""
    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    output_indices = [output["index"] for output in interpreter.get_output_details()]

    def run_model(indices):
        interpreter.set_tensor(0, indices)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return run_model


def load_compiled_model(path, batch_size):
    """Like load_interpreter, through the newer API, which exposes XNNPACK's weight cache."""
    cpu_options = CpuOptions(num_threads=1, xnnpack_weight_cache_path=f"{path}.cache")
    model = CompiledModel.from_file(path, options=Options(cpu_options=cpu_options))
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)

    def run_model(indices):
        inputs[0].write(indices)
        model.run_by_index(0, inputs, outputs)
        return (
            outputs[0].read(batch_size * TOP_K, np.int32).reshape(-1, TOP_K),
            outputs[1].read(batch_size * TOP_K, np.float32).reshape(-1, TOP_K),
        )

    return run_model


def create_backend(arrays, step_count, output_directory, precision, weight_cache=False):
    arrays = pad_hidden_size(quantize_to_int8(arrays) if precision == "int8" else arrays)

    def write_model(batch_size):
        path = output_directory / f"batch_{batch_size}.tflite"
        if not path.exists():
            path.write_bytes(build_model(arrays, precision, step_count, batch_size))
        return str(path)

    @functools.cache
    def load_model(batch_size):  # shapes are static
        load = load_compiled_model if weight_cache else load_interpreter
        return load(write_model(batch_size), batch_size)

    def run_batch(indices):
        return load_model(len(indices))(np.ascontiguousarray(indices.T, np.int32).reshape(-1))

    path = write_model(1)
    startup_code = None if weight_cache else STARTUP_CODE.format(path=path, step_count=step_count)
    return Backend(run_batch, importlib.metadata.version("ai-edge-litert"), startup_code, path)
