"""A PEFT adapter, run beside a model's quantized weights or merged into its float ones."""

from __future__ import annotations

import copy
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe._checkpoint.companions import VOCABULARIES, tokenizer_files
from bitlathe._checkpoint.files import read_object
from bitlathe._checkpoint.names import locate
from bitlathe._conversion.settings import Settings
from bitlathe._families.family import DRAFTER
from bitlathe._formats.opening import generation_in
from bitlathe._models.tokenizers import chat_templates, read_tokenizer
from bitlathe.nn._slots import slots
from bitlathe.nn._tensor import QuantizedTensor
from bitlathe_core import require_package
from bitlathe_core.errors import CheckpointError

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_PREFIX = "base_model.model."
_SPARE = re.compile(
    rf"^{re.escape(_PREFIX + DRAFTER)}|\.(modules_to_save|original_module)\.weight$"
)
"""A drafter's layers, which no loss reaches, and peft's second copies of resized embeddings."""


class Adapter:
    """Making one reads its config, so that most faults are found before the model loads."""

    def __init__(self, name: str) -> None:
        require_package("peft", module="peft")
        from peft import PeftConfig, PeftType

        self.name = name
        try:
            self.folder = folder = locate(name)
            with folder.explaining():
                if not folder.fetch([_CONFIG]):
                    raise CheckpointError(f"{folder.name} has no file {_CONFIG}")
                if not (weights := folder.present(_WEIGHTS)[:1]):
                    raise CheckpointError(f"{folder.name} has no file {_WEIGHTS[0]}")
            settings = Settings(folder.path / _CONFIG, read_object(folder.path / _CONFIG))
            settings.check_numbers("r|lora_alpha|lora_dropout")
            kind = settings.word("peft_type", among=[it.value.lower() for it in PeftType]).upper()
            self.config = PeftConfig.from_peft_type(**{**settings.values, "peft_type": kind})
            self._generation = generation_in(folder)
            folder.download(weights)
        except Exception as error:  # peft's configs raise errors of every kind
            raise self._unreadable(error) from error
        if self.config.is_prompt_learning or settings.get("alora_invocation_tokens"):
            raise ValueError(
                f"the adapter {name} acts on the prompt, which is not supported; name one that "
                "only changes layers, such as a plain LoRA"
            )
        self._files = tokenizer_files(folder)

    @property
    def has_vocabulary(self) -> bool:
        return not set(VOCABULARIES).isdisjoint(self._files)

    @property
    def changes_tokenizer(self) -> bool:
        return bool(self._files)

    def tokenizer(self, config: Any) -> Any:
        """Its own, if it `has_vocabulary`."""
        return read_tokenizer(self.folder, self.name, config)

    def adapt(self, tokenizer: Any) -> Any:
        """The model's tokenizer, with a template and an end token that were saved on their own."""
        path, own = self.folder.path, {}
        if "tokenizer_config.json" in self._files:
            own = read_object(path / "tokenizer_config.json")
        if "special_tokens_map.json" in self._files:
            own = read_object(path / "special_tokens_map.json") | own
        if templates := chat_templates(self.folder):
            is_plain = templates.keys() == {"default"}
            tokenizer.chat_template = templates["default"] if is_plain else templates
        end = own.get("eos_token")
        if (end := end.get("content") if isinstance(end, dict) else end) is not None:
            if not isinstance(end, str) or end not in tokenizer.get_vocab():
                raise CheckpointError(
                    f"the adapter {self.name} ends its answers with {end!r}, which is not one of "
                    "the model's tokens; save its whole tokenizer beside it"
                )
            tokenizer.eos_token = end
        return tokenizer

    def attach(self, model: Any) -> Any:
        """It is not merged, since rounding the sum would lose most of it."""
        return self._wrap(model).get_base_model().eval()

    def merge(self, model: Any, tokenizer: Any) -> Any:
        """The layers that it changes become floats."""
        wrapper = self._wrap(model)
        was_tied = _untie(model)
        _unshare(model)
        model = wrapper.merge_and_unload().eval()
        if was_tied:
            _tie_if_equal(model)
        if tokenizer is not None and tokenizer.eos_token_id is not None and model.can_generate():
            ends = model.generation_config.eos_token_id
            ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
            model.generation_config.eos_token_id = [*dict.fromkeys([*ends, tokenizer.eos_token_id])]
        return model

    def _wrap(self, model: Any) -> Any:
        from peft import PeftModel, load_peft_weights

        config = copy.deepcopy(self.config)
        config.inference_mode = True
        drafter = model._modules.pop("mtp", None)  # transformers has none, so none was tuned
        try:
            path, device, names = str(self.folder.path), str(model.device), _renaming(model)
            _make_room(model, load_peft_weights(path, "cpu", key_mapping=names))
            wrapper = PeftModel(model, config)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*while loading the checkpoint")  # see below
                result = wrapper.load_adapter(
                    path, "default", torch_device=device, key_mapping=names
                )
        except Exception as error:
            raise self._unreadable(error) from error
        finally:
            if drafter is not None:
                model.mtp = drafter
        # peft would only warn, and run a part of the adapter.
        unused = [key for key in result.unexpected_keys if not _SPARE.search(key)]
        if strays := [*result.missing_keys, *unused]:
            raise CheckpointError(
                f"the adapter {self.name} does not fit this model at {strays[0]}; name the model "
                "that it was trained on"
            )
        if self._generation and model.can_generate():
            model.generation_config.update(**self._generation)
        return wrapper

    def _unreadable(self, error: Exception) -> CheckpointError:
        cause = " ".join(str(error).split())[:1000]
        return CheckpointError(f"the adapter {self.name} cannot be loaded: {cause}")


def _renaming(model: nn.Module) -> dict[str, str]:
    """A language model is tuned alone or inside one that takes images, and may run as the other."""
    is_inside = any(name == "model.language_model" for name, _ in model.named_modules())
    own = "model.language_model." if is_inside else "model."
    names = {r"^language_model\.lm_head\.": "lm_head.", r"^model\.language_model\.": own}
    names |= {r"^model\.(?=(layers|embed_tokens|norm)\.)": own}
    is_legacy = hasattr(model, "language_model") and not is_inside
    return {} if is_legacy else names | {r"^language_model\.model\.": own}


def _make_room(model: Any, saved: Mapping[str, Tensor]) -> None:
    """Makes floats of the weights that the adapter replaces, and gives the model its new tokens."""
    whole = {
        re.sub(r"\.(base_layer|token_adapter)\b", "", key.removeprefix(_PREFIX)): tensor
        for key, tensor in saved.items()
    }
    places = list(slots(model))
    for key in whole.keys() & {slot.key for slot in places}:
        if isinstance(old := model.get_parameter(key), QuantizedTensor):
            floats = nn.Parameter(old.dequantize(), requires_grad=False)
            for slot in [slot for slot in places if slot.tensor is old]:
                slot.holder[slot.attribute] = floats
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    own = [it for it in places if it.module in layers and it.attribute == "weight"]
    for count in {len(whole[it.key]) for it in own if it.key in whole} - {len(own[0].tensor)}:
        for slot in [slot for slot in own if isinstance(slot.tensor, QuantizedTensor)]:
            slot.holder[slot.attribute] = nn.Parameter(slot.tensor.dequantize(), False)
        model.resize_token_embeddings(count, mean_resizing=False)


def _ends(model: Any) -> tuple[Any, Any]:
    """The embeddings and the head, under whatever peft has put around them."""

    def inner(layer: Any) -> Any:
        if hasattr(layer, "modules_to_save"):
            return layer.modules_to_save["default"]
        layer = getattr(layer, "token_adapter", layer)
        return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer

    return inner(model.get_input_embeddings()), inner(model.get_output_embeddings())


def _untie(model: Any) -> bool:
    """Merging would add the head's change to the embeddings too, and theirs to the head."""
    embeddings, head = _ends(model)
    config = model.config
    if head is None or not getattr(config, "tie_word_embeddings", False):
        return False
    if model.get_input_embeddings() is embeddings and model.get_output_embeddings() is head:
        return False
    if head.weight is embeddings.weight:
        head.weight = nn.Parameter(head.weight.dequantize().clone(), requires_grad=False)
    return True


def _unshare(model: Any) -> None:
    """Layers that peft has repeated share their weights, and each would get the changes of all."""
    places, ends = list(slots(model)), _ends(model)
    uses = Counter(id(slot.tensor) for slot in places)
    for slot in [it for it in places if uses[id(it.tensor)] > 1 and it.module not in ends]:
        if ".base_layer." in slot.key:
            slot.holder[slot.attribute] = nn.Parameter(slot.tensor.dequantize().clone(), False)


def _tie_if_equal(model: Any) -> None:
    embeddings, head = _ends(model)
    is_tied = torch.equal(head.weight.dequantize(), embeddings.weight.dequantize())
    config = model.config
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = is_tied
    if is_tied:
        head.weight = embeddings.weight
        return
    name = next(name for name, module in model.named_modules() if module is head)
    model.all_tied_weights_keys.pop(f"{name}.weight", None)
