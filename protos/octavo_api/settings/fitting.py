"""The settings that fit a large model: quantisation, ranks and weight streaming."""

from dataclasses import dataclass

from octavo_api.settings.setting import setting


@dataclass(frozen=True)
class FittingSettings:
    quantization: str | None = setting(
        None,
        "Quantises an unquantised model as it loads: fp8, fp8-per-tensor, int8, int4, w8a8 or "
        "w4a8. The last also gives an INT4 checkpoint FP8 activations.",
        pattern="fp8|fp8-per-tensor|int8|int4|w8a8|w4a8",
    )
    head_quantization: str | None = setting(
        None,
        "Quantises the output head as it loads, unless the checkpoint already has: fp8 or int8.",
        pattern="fp8|int8",
    )
    kv_dtype: str = setting(
        "auto", "The KV cache's type: auto (the model's), fp8 or int8.", pattern="auto|fp8|int8"
    )
    gpu_weights_percent: float = setting(
        1.0,
        "Share of the layers' weights that stays on the device, from 0 to 1. "
        "The rest is fetched from host memory in every step.",
        range=(0, 1),
    )
    tp: int = setting(1, "Ranks of a worker that share each layer.", range=(1, 64))
    pp: int = setting(1, "Ranks, or groups of --tp, that hold consecutive layers.", range=(1, 8))
    device_ids: str | None = setting(
        None,
        "The ranks' GPUs, such as 2,3. Default: consecutive ones from --device.",
        pattern="[0-9]+(,[0-9]+)*",
        hint="a number, or numbers with commas between",
    )
