"""The examples in docs/ run as they are written, on the real model that they name."""

import re
from pathlib import Path

import pytest
from models.launch import torchrun

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    return blocks


@pytest.mark.parametrize("page", ["weights.md", "checkpoints.md", "models.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in examples(page):
        if launch := re.match(r"# torchrun --nproc-per-node (\d) (\S+)", block):
            Path(launch[2]).write_text(block)
            assert "Paris" in torchrun(launch[1], launch[2])
        else:
            exec(compile(block, page, "exec"), names)
