"""What the manual points to is there: pages, headings, names and messages."""

import ast
import re

import pytest
from docs.pages import PAGES, ROOT, prose, read, rows, sources, spans

# The methods that only keep a promise of torch's or transformers' own classes.
INHERITED = re.compile(
    r"\.(forward|extra_repr|data_ptr|share_memory_|from_dict|to_dict|quant_method)\b"
)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_somewhere(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    assert {page for page in PAGES if page.startswith("docs/")} <= set(links("README.md"))


def test_the_api_page_has_exactly_the_public_names_and_their_signatures():
    """tests/models/test_public_surface.py holds that file to the code."""
    exports, results, *_ = read("tests/models/public_surface.txt").split("\n\n")
    lines = f"{exports}\n{results}".replace("QuantizedWeight()", "QuantizedWeight").splitlines()
    public = [line.removeprefix("bitlathe.").partition(":")[0] for line in lines]

    listed = []
    for cell, _ in rows("docs/api.md", "name"):
        for name in spans(cell.replace('"', "'")):
            owner = listed[-1].rpartition(".")[0] if name.startswith(".") else ""
            listed.append(owner + name)
    assert sorted(listed) == sorted(name for name in public if not INHERITED.search(name))


def public_names(path):
    """Read from the source, since most of the vendors' wheels are not installed."""
    defined = {}
    for statement in ast.parse(path.read_text(encoding="utf-8")).body:
        match statement:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                defined[name] = statement
            case ast.ClassDef(name) | ast.FunctionDef(name):
                defined[name] = statement
    if "__all__" in defined:
        return set(ast.literal_eval(defined["__all__"].value))
    return {name for name in defined if not name.startswith("_")}


def test_the_api_page_has_exactly_the_other_packages_names():
    public = {
        module: names
        for module, path in sources()
        if module.startswith("bitlathe_") and "._" not in module and (names := public_names(path))
    }
    listed = {
        spans(module)[0]: set(spans(names)) for module, names in rows("docs/api.md", "module")
    }
    assert listed == public


def test_the_quoted_messages_are_in_the_source():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for _, path in sources())
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\0".join(node.value for node in nodes if isinstance(node.value, str))
    messages = [spans(cell)[0] for cell, _ in rows("docs/troubleshooting.md", "message")]
    assert messages
    pieces = [piece.strip() for message in messages for piece in message.split("…")]
    assert [piece for piece in pieces if piece not in strings] == []
