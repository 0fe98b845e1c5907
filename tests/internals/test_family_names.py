"""What is particular to a family is in `_families/`, so that adding one touches nothing else."""

import ast
from pathlib import Path

import bitlathe
from bitlathe._families.registry import FAMILIES

SOURCE = Path(bitlathe.__file__).parent
# They parse a family's chat syntax, or build tiny models to check a device with.
EXEMPT = ("_families/", "_chat/syntaxes/", "_verify/")
# GGUF calls kinds of vocabulary, and rules that split text, after the model that first had them.
GGUF_WORDS = {
    "_formats/gguf/tokenizer.py": {"llama", "gpt2"},
    "_formats/gguf/splitting.py": {"qwen2", "lfm2"},
    "_formats/writers/gguf/tokenizer.py": {"llama", "gpt2", "qwen2", "qwen35"},
}


def words(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        match node:
            case ast.Constant(str(word)) | ast.Name(word) | ast.Attribute(attr=word):
                yield word
            case ast.alias(word) | ast.ImportFrom(str(word)):
                yield from word.split(".")


def test_no_family_is_named_anywhere_else():
    names = set()
    for family in FAMILIES:
        names |= {family.model_type, family.causal_lm, *family.backbone.split(".")}
        names |= {family.gguf.architecture} if family.gguf else set()
    paths = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    found = {
        name: named
        for name, path in paths.items()
        if not name.startswith(EXEMPT) and (named := names & set(words(path)))
    }
    assert found == GGUF_WORDS
