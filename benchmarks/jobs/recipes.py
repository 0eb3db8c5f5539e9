"""torchao's recipes, by name."""

import torch

NAMES = "fp8", "fp8-tensor", "fp8-block", "int8", "fp8-weights", "int8-weights", "int4-weights"


def quantize(module: torch.nn.Module, name: str) -> None:
    """Inductor's settings stay as they are, as when a quantized checkpoint is loaded."""
    import torchao.quantization as ao

    granularities = {
        "fp8": ao.PerRow(),
        "fp8-tensor": ao.PerTensor(),
        "fp8-block": [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])],
    }
    others = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig(),
        "fp8-weights": ao.Float8WeightOnlyConfig(),
        "int8-weights": ao.Int8WeightOnlyConfig(),
        "int4-weights": ao.Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d"),
    }
    config = others.get(name) or ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularities[name])
    config.set_inductor_config = False
    ao.quantize_(module, config)


def stored_bytes(tensor: torch.Tensor) -> int:
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes
