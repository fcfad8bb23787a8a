"""AWQ in its GEMM packing. A module's tensors show whether it is quantised."""

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import HEAD
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.formats.module_names import Exclusions
from gpu_worker.quantization.formats.stored import Format, StoredModule, read_group_size
from gpu_worker.quantization.schemes import Scheme

# A word holds eight outputs: the even ones, and then the odd ones.
_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(Format):
    name = "W4A16_AWQ"

    def __init__(self, config: Config) -> None:
        config.require("bits", 4)
        config.require("zero_point", True)
        config.require("pack_dtype", "int32")
        for key in ("version", "format", "checkpoint_format"):
            config.require(key, "gemm", "GEMM")
        if config.values.get("backend") == "llm-awq":
            config.refuse("backend", "only the GEMM packing is supported")
        config.forbid("lm_head", "dynamic", "rotation", "activation", "adapter")
        self._scheme = Scheme("int4", inputs_per_scale=read_group_size(config, 128))
        self.group_inputs = self._scheme.inputs_per_scale
        self._exclusions = Exclusions(config, "modules_to_not_convert")

    def scheme_of(self, module: str) -> Scheme | None:
        return None if module == HEAD or module in self._exclusions else self._scheme

    def read(self, module: StoredModule) -> Codes | None:
        if not module.header("qweight"):
            return None
        # In every stored tensor, the outputs are the last dimension.
        shape, index, grid = module.shape[::-1], module.index[::-1], module.grid(self._scheme)[::-1]
        values = module.read_packed("qweight", 4, shape, 1, index, _PLACES)
        zeros = module.read_packed("qzeros", 4, grid, 1, places=_PLACES)
        return module.codes(self._scheme, values.T, module.read_scales("scales", grid).T, zeros.T)
