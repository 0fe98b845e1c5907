"""One `from_pretrained`, in which transformers hands over the weights one at a time."""

from __future__ import annotations

import copy
import functools
import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from bitlathe._base import transformers_internals as internals
from bitlathe._checkpoint.files import CONFIG, METHOD, OpenFile
from bitlathe._checkpoint.location import Folder
from bitlathe._conversion.entry import Checkpoint
from bitlathe._conversion.settings import Settings
from bitlathe._formats import additions, native
from bitlathe._formats.matching import Match
from bitlathe._formats.tensors import Tensors
from bitlathe._quantizer.plan import make_plan
from bitlathe._weight.rounding import round_weight
from bitlathe._weight.weight import QuantizedWeight
from bitlathe.nn import _offload
from bitlathe.nn._slots import install, slots
from bitlathe.nn._state import SUFFIXES, Header, to_tensors
from bitlathe.nn._tensor import QuantizedTensor
from bitlathe.transformers._config import BitlatheConfig
from bitlathe.transformers._pages import MappedFiles
from bitlathe_core.errors import CheckpointError


class Loading(internals.ConversionOps):
    def __init__(self, model: Any, config: BitlatheConfig) -> None:
        self.config = config
        self.ties: dict[str, str] = dict(model.all_tied_weights_keys)
        self.headers: dict[str, Header] = {}
        """The model's parameters that will be quantized."""
        self.device_map: Any = None
        self.failure: Exception | None = None

    @abstractmethod
    def weight(self, key: str, given: Tensor, on_disk: bool) -> QuantizedWeight:
        """The weight for a parameter, from the tensor that transformers read for it."""

    def for_disk(self, key: str, tensor: QuantizedTensor) -> dict[str, Tensor]:
        """The tensors that transformers must write to its offload folder."""
        return {}

    def convert(
        self, input_dict: dict[str, Any], *args: Any, model: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, value in input_dict.items():
            if key not in self.headers:
                converted[key] = value
                continue
            kwargs["missing_keys"].discard(key)
            if self.failure is None:
                try:
                    converted |= self._convert(
                        model, key, *(value if type(value) is list else [value])
                    )
                except Exception as error:
                    self.failure = error  # transformers would log it and raise a vaguer one
        return converted

    def _convert(self, model: Any, key: str, given: Tensor) -> dict[str, Tensor]:
        on_disk = (
            isinstance(self.device_map, dict)
            and internals.get_device(self.device_map, key) == "disk"
        )
        weight = self.weight(key, given, on_disk)
        tensor = self.headers[key].wrap(weight, given.dtype, self.config.exact)
        if not on_disk:
            return {key: tensor._as_parameter()}
        path, _, attribute = key.rpartition(".")
        placeholder = tensor._like(tensor.quantized.to("meta"))._as_parameter()
        internals.set_initialized([placeholder])
        model.get_submodule(path)._parameters[attribute] = placeholder
        return self.for_disk(key, tensor)

    def finish(self, model: Any) -> None:
        if self.failure is not None:
            raise self.failure
        # Only now, since transformers expects the keys of a state dict to be parameters.
        for slot in slots(model):
            install(slot, slot.tensor)
            if isinstance(slot.tensor, QuantizedTensor) and _offload.is_offloaded(slot.module):
                _offload.adapt(slot.module, slot.module._hf_hook)
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_cpu and not isinstance(tensor, QuantizedTensor):
                tensor.data = tensor.data.clone()  # transformers leaves it mapped from its file


class FromFloats(Loading):
    """Quantizes a float checkpoint."""

    def __init__(self, model: Any, config: BitlatheConfig, files: Sequence[Path]) -> None:
        super().__init__(model, config)
        self.mapped = MappedFiles(files)
        self.drafter = additions.add_float_drafter(model, files)
        plan = make_plan(model, config._settings(), self.ties)
        self.drafting: Any = model._modules.pop("mtp") if self.drafter else None  # until `finish`
        self.schemes = {slot.key: it.scheme for it in plan.targets for slot in it.slots}
        for places, scheme, transposed, *_ in plan.targets:
            values = places[0].tensor.mT if transposed else places[0].tensor
            info = scheme.info(*values.shape[-2:])
            kind = info.bits, info.group_size, transposed, values.dtype, info.encoding
            header = Header.make(values.shape, *kind)
            self.headers |= {slot.key: header for slot in places}

    def weight(self, key: str, given: Tensor, on_disk: bool) -> QuantizedWeight:
        header = self.headers[key]
        if tuple(given.shape) != header.shape:
            raise CheckpointError(
                f"{key} has shape {list(given.shape)}, but the model's has {list(header.shape)}; "
                "to replace that layer, name it in BitlatheConfig's skip"
            )
        values = given.mT if header.transposed else given
        bits, group_size, grid = self.schemes[key]
        weight = round_weight(f"quantize: {key}", values, bits, group_size, None, grid)
        self.mapped.release(given)
        return weight

    def finish(self, model: Any) -> None:
        if self.drafter and self.failure is None:
            model.mtp, device = self.drafting.eval(), model.get_output_embeddings().weight.device
            additions.read_drafter(
                model, self.drafter, torch.device("cpu") if device.type == "meta" else device
            )
            for slot in slots(model):
                if slot.key in self.drafter.sources and slot.key in self.headers:
                    weight = self.weight(slot.key, slot.tensor.detach(), False)
                    tensor = self.headers[slot.key].wrap(weight, model.dtype, self.config.exact)
                    slot.holder[slot.attribute] = tensor._as_parameter()
        super().finish(model)

    def for_disk(self, key: str, tensor: QuantizedTensor) -> dict[str, Tensor]:
        stored = to_tensors("", tensor)
        del stored[""]  # the header; the placeholder on meta says the same
        source = self.ties.get(key, key)
        names = [source, *(name for name, other in self.ties.items() if other == source)]
        return {name + suffix: part for name in names for suffix, part in stored.items()}


class FromStored(Loading):
    """Loads one of our checkpoints, and refuses to leave any of its tensors random."""

    def __init__(
        self, model: Any, config: BitlatheConfig, files: Sequence[Path], device_map: object
    ) -> None:
        super().__init__(model, config)
        if not files:
            raise CheckpointError(
                "a quantized model loads from its folder; for a state dict, use load_state_dict"
            )
        folder, tensors = Folder(files[0].parent), Tensors([*map(OpenFile, files)])
        settings = Settings(folder.path / CONFIG, config.to_dict())
        entries = tensors.with_rest(native.read(settings, tensors))
        stored = Checkpoint(
            METHOD, folder, tensors.location, settings.file, {}, None, settings, entries
        )
        additions.add_scaled_activations(model, entries)
        if not isinstance(device_map, dict) or device_map.keys() & {"", "mtp"}:
            additions.add_drafter(model, entries)
        self.match = whole = Match(stored, model, {})
        self.headers = self.match.headers
        # The class that was saved must be complete; another one may rightly add a new head.
        saved = getattr(transformers, (model.config.architectures or [""])[0], None)
        if saved is not None and saved is not type(model):
            whole = Match(
                stored, internals.build_on_meta(saved, copy.deepcopy(model.config), model.dtype), {}
            )
        whole.check_complete(allow_extra_floats=True)
        internals.ignore_patterns(model, [f"{re.escape(suffix)}$" for suffix in SUFFIXES])

    def weight(self, key: str, given: Tensor, on_disk: bool) -> QuantizedWeight:
        return self.headers[key].on_meta() if on_disk else self.match.weight(key, given.device)

    def finish(self, model: Any) -> None:
        super().finish(model)
        for slot in slots(model):
            name = self.match.sources.get(slot.key)
            if name in self.headers and _offload.is_offloaded(slot.module):
                source = functools.partial(self.match.weight, name, torch.device("cpu"))
                _offload.set_source(slot.module, slot.attribute, source)
