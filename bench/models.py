"""Benchmark models and windows, generated with numpy alone. The int8 weights are bounded."""

import numpy as np

from nextloc_min import _modelfile

FIRST_LOCATION_ID = 10_000
WEIGHT_STANDARD_DEVIATION = 4.3  # of uniform integers in [-7, 7]


def create_paper_model(location_count, precision, seed=0):
    """Return the paper's network with random weights, which are equal in every precision."""
    header = _modelfile.create_header(
        "paper",
        precision="int8",
        locations=location_count,
        window=5,
        steps=5,
        embedding=10,
        hidden=location_count // 4,
        layers=2,
        notes=["random weights"],
    )
    rng, arrays = np.random.default_rng(seed), {}
    for name, (dtype, shape) in _modelfile.get_tensor_specs(header).items():
        if dtype == "|i1":  # the range also fits int4
            arrays[name] = rng.integers(-7, 8, shape, np.int8)
        elif name.endswith("scale"):  # pre-activations near unit variance, and a peaked softmax
            gain = 6 if name.startswith("head") else 0.8
            scale = gain / WEIGHT_STANDARD_DEVIATION / header["hidden"] ** 0.5
            arrays[name] = np.full(shape, scale, np.float32)
        else:
            arrays[name] = rng.normal(0, 1 if name == "embedding" else 0.2, shape).astype(dtype)
    location_ids = list(range(FIRST_LOCATION_ID, FIRST_LOCATION_ID + location_count))
    model_data = _modelfile.ModelData(header, location_ids, arrays)
    if precision == "int8":
        return model_data
    return {"int4": convert_to_int4, "float32": convert_to_float32}[precision](model_data)


def unpack_weights(model_data, name):
    """Return the quantized matrix `name` as int8, with one weight per element."""
    packed = model_data.arrays[name]
    if model_data.header["precision"] == "int8":
        return packed
    # The inverse of _modelfile.pack_integer_weights.
    words = packed.reshape(len(packed), -1, 4).astype(np.int16)
    nibbles = np.dstack([words & 15, words >> 4]).reshape(len(packed), -1)
    return (nibbles[:, : model_data.header["hidden"]] - 8).astype(np.int8)


def convert_to_float32(model_data):
    """Return `model_data` with every quantized matrix dequantized."""
    arrays = {
        name: array for name, array in model_data.arrays.items() if not name.endswith("scale")
    }
    for name in arrays:
        if (scales := model_data.arrays.get(name.split(".weight")[0] + ".scale")) is not None:
            arrays[name] = (unpack_weights(model_data, name) * scales[:, None]).astype(np.float32)
    return model_data._replace(header=model_data.header | {"precision": "float32"}, arrays=arrays)


def convert_to_int4(model_data):
    """Return `model_data` in int4, by round-to-nearest quantization unless it is int4 already."""
    if model_data.header["precision"] == "int4":
        return model_data
    header, arrays = (
        model_data.header | {"precision": "int4"},
        convert_to_float32(model_data).arrays,
    )
    for scale_name in [
        name for name in _modelfile.get_tensor_specs(header) if name.endswith("scale")
    ]:
        weight_name = scale_name.replace("scale", "weight")
        arrays[scale_name] = np.abs(arrays[weight_name]).max(axis=1) / 7
        quantized = np.rint(arrays[weight_name] / arrays[scale_name][:, None])
        arrays[weight_name] = _modelfile.pack_integer_weights(quantized, "int4")
    return model_data._replace(header=header, arrays=arrays)


def generate_windows(location_ids, window_length, window_count, seed=0):
    """Return random windows, which repeat only if too few distinct ones exist.

    A window of more than 8 steps revisits a small set of locations, as real histories do.
    """
    rng = np.random.default_rng(seed)
    indices = rng.integers(len(location_ids), size=(2 * window_count, window_length))
    if window_length > 8:
        indices = (indices[:, :1] + rng.geometric(0.12, indices.shape)) % len(location_ids)
    indices = rng.permutation(np.unique(indices, axis=0))
    return np.array(location_ids)[np.resize(indices, (window_count, window_length))]
