import gzip
import json
import statistics
import tracemalloc

import pytest

from bitlathe._data import tokens
from bitlathe._data.documents import read_documents
from bitlathe._data.tokens import spread

TEXT = "Café “one”\nand two"
LINES = '{"id": "a", "text": "Café “one”"}\n{"id": "b", "text": "two\u2028more"}\n'
TEXTS = ["Café “one”", "two\u2028more"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_documents(tmp_path / name, read.notes.append))

    read.notes = []
    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(read, encoding, newline):
    assert read(f"{TEXT}\n".replace("\n", newline).encode(encoding), "a.txt") == [TEXT]
    assert ["Windows-1252" in note for note in read.notes] == [True] * (encoding == "cp1252")


def test_a_markdown_fence_is_ignored(read):
    assert read(f"```json\n{LINES}```\n") == TEXTS


def test_utf_8_that_was_cut_off_stays_utf_8(read):
    assert read("é é é".encode()[:-1], "a.txt") == ["é é \ufffd"]
    assert "1 damaged" in read.notes[0]


@pytest.mark.parametrize("name", ["data.JSONL", "data.txt"])
@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n\ufeff"),
        LINES.replace("\n", ",\n").replace('"text"', '"Text"'),
        LINES + '{"id": "c", "text": null}\n{"text": ""}\n{}\n',
        LINES + '{"id": 3}\n\0',
        LINES + '{"id": "c"}',
        gzip.compress(LINES.encode(), mtime=0),
        json.dumps([{"text": text} for text in TEXTS], indent=2),
        json.dumps({"rows": 2, "data": [{"sentence": text, "label": 1} for text in TEXTS]}),
    ],
)
def test_layouts_of_json(read, content, name):
    assert read(content, name) == TEXTS


@pytest.mark.parametrize(
    "record",
    [
        CHAT,
        {"messages": CHAT},
        {"messages": [{"content": "Hi"}, {"role": " Assistant ", "content": "Hello"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, CHAT[1]]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_conversations(read, record):
    assert read(json.dumps(record)) == [CHAT]


@pytest.mark.parametrize(
    "text", ["[1] A citation", "{ a block }", '{"a": } is wrong', '"Hi," I said']
)
def test_prose_that_begins_like_json_is_prose(read, text):
    assert read(text, "a.txt") == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "holds no text"),
        (LINES + '{"text": "cut', "line 3: the record is not JSON"),
        (LINES + '{"en": "a", "fr": "b"}', "line 3: cannot tell which of the fields 'en', 'fr'"),
        ("[1, 2]", "line 1: a record must be text.*got 1"),
        (b"PAR1\x15\x04\x00\x00\x15\x80", "is not text"),
        (gzip.compress(LINES.encode(), mtime=0)[:-9], "damaged gzip"),
        ("Привет, мир".encode("cp1251"), "is not text"),
        pytest.param("[" * 100_000, "line 1: the record is nested too deeply", id="open"),
        pytest.param('{"a":' * 1200 + '"b"' + "}" * 1200, "nested too deeply", id="closed"),
    ],
)
def test_bad_files_are_refused(read, content, message):
    with pytest.raises(ValueError, match=f"data.jsonl.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("words", "encoding"),
    [("Привет, мир", "cp1251"), ("こんにちは、世界。", "shift_jis"), ("你好世界", "gbk")],
)
def test_another_script_among_english_is_not_read_as_western(read, words, encoding):
    text = "The quick brown fox jumps over the lazy dog.\n" * 40 + words
    with pytest.raises(ValueError, match="line 41, is not text in UTF-8"):
        read(text.encode(encoding), "a.txt")


def test_a_record_with_no_text_is_named(read):
    assert read(LINES + '{"id": 3}\n{"text": " "}\n') == TEXTS
    (note,) = read.notes
    assert "line 3: skipping this" in note


def test_passages_come_from_all_over_and_lose_nothing():
    passages = spread([" ".join(map(str, range(50_000)))])
    assert sorted(map(int, " ".join(passages).split())) == list(range(50_000))
    firsts = [int(passage.split()[0]) for passage in passages[:16]]
    assert min(firsts) < 15_000 < 35_000 < max(firsts)


def test_one_wrong_byte_does_not_spoil_utf_8(read):
    assert read(f"{TEXT} ".encode() + b"\xe9" + TEXT.encode(), "a.txt") == [f"{TEXT} é{TEXT}"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_long_text_that_starts_as_ascii(read, encoding):
    text = "plain words\n" * 300_000 + TEXT
    assert "\n".join(read(text.encode(encoding), "a.txt")) == text


RECORDS = [{"text": f"{number} " + "é" * 500} for number in range(1000)]


@pytest.mark.parametrize("name", ["data.json", "data.txt"])
@pytest.mark.parametrize(
    "layout",
    [
        lambda: "\n".join(map(json.dumps, RECORDS)),
        lambda: json.dumps(RECORDS, indent=1),
        lambda: json.dumps({"data": RECORDS}),
    ],
)
def test_records_lie_across_blocks(read, layout, name):
    assert read(layout(), name) == [record["text"] for record in RECORDS]


def test_an_error_far_into_a_file_gives_its_line(read):
    with pytest.raises(ValueError, match="line 1001: the record is not JSON"):
        read("\n".join(map(json.dumps, RECORDS)) + "\n{oops}\n")
    with pytest.raises(ValueError, match="the array is not closed"):
        read(json.dumps(RECORDS)[:-1])


def test_a_large_file_is_sampled_evenly_and_never_held(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_MOST_KEPT", 1 << 20)
    with (tmp_path / "a.txt").open("w") as file:
        file.writelines(f"{number} {'word ' * 300}\n" for number in range(30_000))
    tracemalloc.start()
    try:
        passages = spread(read_documents(tmp_path / "a.txt", print))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "a.txt").stat().st_size / 3
    assert 12_000 < statistics.median(int(passage.split()[0]) for passage in passages) < 18_000
