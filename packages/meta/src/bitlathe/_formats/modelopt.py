"""FP8 and NVFP4, as NVIDIA's Model Optimizer exports them.

weight          E4M3 [N, K], or two FP4 codes in a byte
weight_scale    for the tensor or each row; in NVFP4, E4M3 for each 16 inputs
weight_scale_2  in NVFP4, for the tensor
"""

from __future__ import annotations

from collections.abc import Iterator

from bitlathe._conversion.entry import Entry
from bitlathe._conversion.settings import Settings
from bitlathe._formats import small_floats
from bitlathe._formats.tensors import Tensors

_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision")


def read(settings: Settings, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
    inner = settings.section("quantization")  # as in hf_quant_config.json
    (inner if inner.values else settings).word("quant_algo", among=_ALGORITHMS)
    tensors.drop_activation_scales()
    for layer in tensors.layers(".weight_scale"):
        name = f"{layer}.weight"
        if f"{name}_scale_2" in tensors.left:
            scales, factor = (
                tensors.take(f"{name}_scale", ["F8_E4M3"]),
                tensors.scalar(f"{name}_scale_2"),
            )
            yield name, small_floats.fp4(tensors.take(name, ["U8"]), scales, 16, factor)
        else:
            codes, scales = tensors.take(name, small_floats.FP8), tensors.left.pop(f"{name}_scale")
            yield name, small_floats.fp8(codes, scales)
