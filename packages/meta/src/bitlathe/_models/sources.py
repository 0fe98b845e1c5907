"""Finding and loading the model that a command names."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from bitlathe._base.arguments import check_bits, check_group_size
from bitlathe._base.extras import require_transformers
from bitlathe._checkpoint.companions import MODULES, module_folders
from bitlathe._checkpoint.files import CONFIG
from bitlathe._checkpoint.location import Folder
from bitlathe._checkpoint.names import find
from bitlathe._conversion.entry import FLOAT, Checkpoint
from bitlathe._families.registry import has_native_step
from bitlathe._formats.additions import add_float_drafter, read_drafter
from bitlathe._formats.opening import open_found, stamp
from bitlathe._models.adapters import Adapter
from bitlathe._models.loading import fill
from bitlathe._models.quantizing import quantize
from bitlathe._models.sizing import check_fits, size_of
from bitlathe._models.skeleton import model_class, skeleton
from bitlathe._models.tokenizers import read_tokenizer
from bitlathe._quantizer.plan import QuantizeOptions, make_plan
from bitlathe_core.errors import CheckpointError


class ModelSource:
    """A model whose config has been read. `asked` holds the settings that the user gave."""

    def __init__(
        self,
        command: str,
        name: str,
        asked: Mapping[str, Any],
        exact: bool = False,
        *,
        revision: str | None = None,
        filename: str | None = None,
        adapter: str | None = None,
    ) -> None:
        check_bits(command, asked.get("bits", 4), "--bits")
        check_group_size(command, asked.get("group_size"))
        self.settings = QuantizeOptions(**asked, exact=exact)
        require_transformers()
        self.command, self.name, self.asked = command, name, asked
        self.revision, self.filename = revision, filename
        self.adapter = None if adapter is None else Adapter(adapter)
        found = find(name, revision, filename)
        found.folder.before_download = lambda: self._check_fits(
            open_found(found, headers_only=True)
        )
        self.checkpoint = checkpoint = open_found(found)
        self._stamp = stamp(checkpoint.folder.path / CONFIG)
        self.is_quantized = checkpoint.is_quantized
        stored = _stored_settings(checkpoint) if checkpoint.is_ours else {}
        for key, value in asked.items() if self.is_quantized else ():
            if not stored or stored.get(key, value) != value:
                how = f"with {key}={stored.get(key)}" if stored else f"as {checkpoint.format}"
                raise ValueError(
                    f"{command}: {name} is already quantized, {how}, and keeps its codes; leave "
                    f"out --{key.replace('_', '-')}, or name the float model"
                )
        if self.is_quantized and asked:
            self.settings = QuantizeOptions(**stored | dict(asked), exact=exact)
        self.kind, self.config = model_class(checkpoint)
        if not (self.is_quantized or asked.keys() & {"bits", "format"}):
            bits = default_bits(checkpoint, self.kind)
            self.settings = QuantizeOptions(bits, **asked, exact=exact)

    @property
    def is_language_model(self) -> bool:
        return _is_language_model(self.checkpoint, self.kind)

    @property
    def has_native_step(self) -> bool:
        return has_native_step(self.kind, self.config)

    def tokenizer(self) -> Any:
        """The adapter's, if it has one."""
        folder, adapter = self.checkpoint.folder, self.adapter
        if adapter and adapter.has_vocabulary:
            return adapter.tokenizer(self.config)
        if self.checkpoint.format == "gguf":
            from bitlathe._formats.gguf.tokenizer import build_tokenizer

            tokenizer = build_tokenizer(self.checkpoint.settings)
        else:
            tokenizer = read_tokenizer(folder, self.name, self.config)
            if stamp(folder.path / CONFIG) != self._stamp:
                raise CheckpointError(f"{self.name} was saved again while it was being loaded")
        return adapter.adapt(tokenizer) if adapter else tokenizer

    def files(self) -> list[Path]:
        """Those of its weights, which are downloaded now if they are floats on the Hub."""
        folder, names = self.checkpoint.folder, self.checkpoint.files
        with folder.explaining():
            folder.download(names)
            for name in names:
                folder.open(name).close()  # says what is wrong with one that is missing or empty
        return [folder.path / name for name in names]

    def _check_fits(self, checkpoint: Checkpoint) -> None:
        bits = default_bits(checkpoint, model_class(checkpoint)[0]) if checkpoint.is_float else 4
        settings = QuantizeOptions(**{"bits": bits, **self.asked})
        check_fits(self.command, self.name, size_of(checkpoint, settings))

    def check_is_float_for(
        self, command: str, calibration: str | None, average: float | None
    ) -> None:
        if self.is_quantized and (average is not None or (calibration or "none").lower() != "none"):
            option = "--calibration" if average is None else "--average-bits"
            raise ValueError(
                f"{command}: {self.name} is already quantized; leave out {option}, or name the "
                "float model"
            )

    def load(self, device: torch.device, dtype: torch.dtype | None) -> Any:
        """The quantized model. Given settings also pack the float layers of one of our folders."""
        self._check_fits(self.checkpoint)
        # Floats are cast afterwards, or each would be read into a wider copy first.
        if self.checkpoint.format == FLOAT and not isinstance(self.config, dict):
            from bitlathe.transformers import BitlatheConfig

            config = BitlatheConfig(**vars(self.settings))
            model = self._from_pretrained(device, quantization_config=config)
        elif self.is_quantized and not self.asked:
            return self.load_float(device, dtype)
        else:
            model = self.load_float(device, None)
            if self.float_layers(model):
                quantize(model, **vars(self.settings))
        return model if dtype is None else model.to(dtype)

    def page_release(self) -> Callable[[torch.Tensor], None]:
        """Frees a loaded float tensor's memory, which is read from its file again at need.

        Only for a model that is as `load_float` gave it: a write through `.data` would be lost.
        """
        from bitlathe.transformers._pages import MappedFiles

        files = MappedFiles(list(self.checkpoint.folder.path.glob("*.safetensors")))

        def release(tensor: torch.Tensor) -> None:
            if not (tensor.is_inference() or tensor._version):  # some models write to theirs
                files.release(tensor)

        return release

    def float_layers(self, model: Any) -> int:
        """How many of the model's layers the settings would still quantize."""
        return len(make_plan(model, self.settings).targets)

    def load_float(self, device: torch.device, dtype: torch.dtype | None) -> Any:
        """The model as it is stored."""
        if self.checkpoint.format != FLOAT:
            return fill(self.command, self.checkpoint, None, device, dtype, self.settings.exact)[0]
        return self._from_pretrained(device, dtype=dtype or "auto")

    def _from_pretrained(self, device: torch.device, **options: Any) -> Any:
        """A float model's own library reads it, since it knows every older layout of its files."""
        from bitlathe._base.transformers_internals import BUILDING

        kind, folder, empty = self.kind, self.checkpoint.folder, skeleton(self.checkpoint, None)
        files = self.files()
        if isinstance(self.config, dict):
            options = {}
        else:
            # Some sentence-transformers models name the class that their encoder was trained in.
            if kind.__name__.endswith("ForMaskedLM") and _pools_tokens(folder):
                kind = type(empty.base_model)
            device_map = None if device.type == "cpu" else {"": device}
            # use_kernels would fetch code from the Hub and run it.
            options |= {"config": self.config, "device_map": device_map, "use_kernels": False}
        try:
            with BUILDING:
                model, info = kind.from_pretrained(
                    str(folder.path), output_loading_info=True, **options
                )
        except (SafetensorError, RuntimeError) as error:
            raise CheckpointError(f"the weights of {self.name} cannot be read: {error}") from error
        self._check_keys(info["missing_keys"], sorted(info["unexpected_keys"]))
        if isinstance(self.config, dict):
            return model.to(device)
        if "quantization_config" not in options and (drafter := add_float_drafter(model, files)):
            read_drafter(model, drafter, device)
        if self.checkpoint.generation is not None and model.can_generate():
            model.generation_config = empty.generation_config
        model.name_or_path = str(folder.path)
        return model

    def _check_keys(self, missing: Any, unused: list[str]) -> None:
        if missing:
            raise CheckpointError(f"{self.name} lacks the tensor {min(missing)}")
        if factors := [n for n in unused if re.search(r"weight.(scale|zero)|\.(scales?|SCB)$", n)]:
            raise CheckpointError(
                f"{self.name} has {factors[0]}, so it is quantized, in a format that its config "
                "does not name; name the float model"
            )
        if unused:
            warnings.warn(
                f"{self.name}: a {self.kind.__name__} has no place for {len(unused)} of its "
                f"tensors, such as {unused[0]}, so they are left out",
                stacklevel=2,
            )


def default_bits(checkpoint: Checkpoint, kind: Any) -> int:
    """At 4 bits an embedder no longer matches an existing index, and a transcriber mishears."""
    return 4 if _is_language_model(checkpoint, kind) else 8


def _is_language_model(checkpoint: Checkpoint, kind: Any) -> bool:
    writes = getattr(kind, "main_input_name", None) == "input_ids" and kind.can_generate()
    return bool(writes and (checkpoint.format == "gguf" or not checkpoint.folder.fetch([MODULES])))


def _stored_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Those with which one of our folders was quantized, as far as it tells."""
    kinds = [entry.kind for entry in checkpoint.entries.values() if entry.kind]
    scale_bits = 8 if any(kind.encoding.block_groups for kind in kinds) else 16
    usual = {key: checkpoint.settings.values.get(key) for key in ("bits", "group_size")}
    return usual | {"scale_bits": scale_bits}


def _pools_tokens(folder: Folder) -> bool:
    """Whether it is a sentence-transformers model, and not a sparse one, which needs its head."""
    return any(
        "Pooling" in name and "Splade" not in name for name in module_folders(folder).values()
    )
