"""The files beside a model's weights that belong to it: tokenizers, processors and modules."""

from __future__ import annotations

from fnmatch import fnmatchcase

from bitlathe._checkpoint.files import CONFIG, WEIGHTS, read_json
from bitlathe._checkpoint.location import Folder
from bitlathe_core.errors import CheckpointError

VOCABULARIES = """
tokenizer.json tokenizer.model tekken.json tiktoken.model vocab.json vocab.txt vocab-src.json
vocab-tgt.json target_vocab.json entity_vocab.json spiece.model spm.model spm_char.model source.spm
target.spm sentencepiece.model sentencepiece.bpe.model prophetnet.tokenizer
""".split()  # noqa: SIM905
_SETTINGS = """
tokenizer_config.json added_tokens.json special_tokens_map.json chat_template.jinja
chat_template.json merges.txt bpe.codes byte_maps.json dict.txt emoji.json normalizer.json
word_pronunciation.json word_shape.json preprocessor_config.json processor_config.json
video_preprocessor_config.json audio_tokenizer_config.json
""".split()  # noqa: SIM905
MODULES, TEMPLATES = "modules.json", "additional_chat_templates"
_MODULE_SETTINGS = (MODULES, "config_sentence_transformers.json", "sentence_bert_config.json")


def tokenizer_files(folder: Folder) -> list[str]:
    """Fetches and names the files that transformers' tokenizers and processors write."""
    templates = [n for n in folder.files if fnmatchcase(n, f"{TEMPLATES}/*.jinja")]
    return folder.fetch([*VOCABULARIES, *_SETTINGS, *templates])


def module_folders(folder: Folder) -> dict[str, str]:
    """The subfolder of each module of a sentence-transformers model, after its transformer."""
    path = folder.path / MODULES
    modules = read_json(path) if folder.fetch([MODULES]) else []
    try:
        folders = {str(module["name"]): module["path"] for module in modules if module["path"]}
        if not all(name.replace("_", "").replace("-", "").isalnum() for name in folders.values()):
            raise ValueError("a path is not the name of a subfolder")
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise CheckpointError(f"{path} is not a list of modules: {error!r}") from error
    return folders


def module_files(folder: Folder) -> list[str]:
    """Fetches and names the files that sentence-transformers adds to a transformer's."""
    if not folder.fetch([MODULES]):
        return []
    names = folder.fetch(_MODULE_SETTINGS)
    for module in module_folders(folder).values():
        names += folder.fetch([f"{module}/{CONFIG}"])
        names += folder.fetch([f"{module}/{WEIGHTS}"]) or folder.fetch(
            [f"{module}/pytorch_model.bin"]
        )
    return names
