"""The paper's network on PyTorch."""

import torch
from peer_worker import TOP_K, Backend, count_layers
from torch.nn.functional import linear


def create_backend(arrays, step_count, output_directory, precision):
    torch.set_num_threads(1)
    dtype = {"float32": torch.float32, "bf16": torch.bfloat16}[precision]
    tensors = {name: torch.tensor(array, dtype=dtype) for name, array in arrays.items()}
    layers = [f"layer{index}" for index in range(count_layers(arrays))]

    @torch.inference_mode()
    def run_batch(indices):
        states = tensors["embedding"][torch.from_numpy(indices).T]
        for layer in layers:
            weight, bias = tensors[f"{layer}.input.weight"], tensors[f"{layer}.input.bias"]
            states, recurrent = linear(states, weight, bias), tensors[f"{layer}.recurrent.weight"].T
            states[0].tanh_()
            for step in range(1, step_count):
                states[step].addmm_(states[step - 1], recurrent).tanh_()
        logits = linear(states[-1], tensors["head.weight"], tensors["head.bias"])
        probabilities, top_indices = logits.softmax(1, torch.float32).topk(TOP_K)
        return top_indices.numpy(), probabilities.numpy()

    return Backend(run_batch, torch.__version__)
