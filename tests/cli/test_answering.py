"""`generate` and `chat` say what transformers' own generation says."""

import re

import peft
import pytest
import torch
import transformers
from server import scripted
from text import chat_model
from text.chat_model import greedy, make_model, prompt_of, user

OPTIONS = ["--exact", "--max-new-tokens=8"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, chat_model.save(folder, context=100_000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_generate_reads_stdin(run, saved, encoding):
    folder, model = saved
    stdin = "Un café,\r\nplease?\r\n".encode(encoding)
    system = {"role": "system", "content": "Be brief."}
    expected = greedy(model, prompt_of(system, user("Un café,\nplease?")), 8)
    result = run("generate", folder, "-", "--system", "Be brief.", *OPTIONS, stdin=stdin)
    assert result[:2] == (0, expected + "\n")


@pytest.mark.parametrize(
    ("stdin", "message"),
    [(b"\n", "stdin is empty"), (b"a" * 3_200_001, "over 3,200,000 characters")],
    ids=["empty", "long"],
)
def test_bad_stdin(run, saved, stdin, message):
    code, out, err = run("generate", saved[0], "-", stdin=stdin)
    assert (code, out) == (1, "")
    assert message in err


@pytest.mark.parametrize(
    "options",
    [["--temperature=1e-45"], ["--temperature=9", "--top-k=1"], ["--temperature=9", "--top-p=0"]],
)
def test_sampling_that_leaves_one_token_is_greedy(run, saved, options):
    expected = greedy(saved[1], prompt_of(user("Hi")), 8)
    assert run("generate", saved[0], "Hi", *OPTIONS, *options)[1] == expected + "\n"


def test_sampling_options_with_no_temperature_get_a_note(run, saved):
    assert "give --temperature too" in run("generate", saved[0], "Hi", *OPTIONS, "--top-k=0")[2]


def test_a_repetition_penalty_and_stop_strings(run, saved):
    folder, model = saved
    text = greedy(model, prompt_of(user("Hi")), 8, repetition_penalty=3.0)
    assert text != greedy(model, prompt_of(user("Hi")), 8)
    options = ["--repetition-penalty=3", "--stop=?", "--stop", text[5:7]]
    assert run("generate", folder, "Hi", *OPTIONS, *options)[1] == text[:5] + "\n"


def save_adapter(model, folder):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained(folder)
    return tuned.merge_and_unload()


def test_an_adapter(run, saved, tmp_path):
    merged = save_adapter(chat_model.save(tmp_path / "base"), tmp_path / "adapter")
    expected = greedy(merged, prompt_of(user("Hi")), 8)
    assert expected != greedy(saved[1], prompt_of(user("Hi")), 8)
    options = [*OPTIONS, "--adapter", tmp_path / "adapter"]
    assert run("generate", saved[0], "Hi", *options)[1] == expected + "\n"
    assert run("chat", saved[0], *options, stdin=b"Hi")[1] == expected + "\n"


def test_an_adapter_for_another_model_is_refused(run, saved, tmp_path):
    model = make_model()
    del model.model.layers[1]
    save_adapter(model, tmp_path)
    code, out, err = run("generate", saved[0], "Hi", "--adapter", tmp_path)
    assert (code, out) == (1, "")
    assert re.search("does not fit this model at .*layers.1", err)


def answers(model, questions, messages):
    for question in questions:
        messages = [*messages, user(question)]
        messages.append({"role": "assistant", "content": greedy(model, prompt_of(*messages), 8)})
        yield messages[-1]["content"]


def test_chat_takes_a_message_a_line_and_keeps_its_cache(run, saved):
    code, out, err = run("chat", saved[0], *OPTIONS, stdin=b"Hi\r\n\n/exit\nBye")
    assert (code, out.split()) == (0, list(answers(saved[1], ["Hi", "/exit", "Bye"], [])))
    assert f"after {len(prompt_of(user('Hi'))) + 7} cached" in err


def test_chat_drops_the_oldest_turns_and_keeps_the_system_prompt(run, saved):
    system = {"role": "system", "content": "S"}
    lines = b"A\nB\nC\n" + b"long" * 5000 + b"\nD\n"
    code, out, err = run("chat", saved[0], *OPTIONS, "--system=S", "--context=80", stdin=lines)
    expected = [*answers(saved[1], "AB", [system]), *answers(saved[1], "CD", [system])]
    assert (code, out.split()) == (1, expected)
    assert "the context of 80 tokens is full; the oldest 2 turns were dropped" in err
    assert err.count("too many for a context of 80 tokens") == 1


def test_the_engines_options(run, saved, tmp_path):
    folder, model = saved
    expected = greedy(model, prompt_of(user("Hi")), 40) + "\n"
    threads = torch.get_num_threads()
    options = ["--exact", "--max-new-tokens=40", "--cache-size=2MB", "--threads=1"]
    try:
        code, out, err = run("generate", folder, "Hi", *options, "--draft", folder)
        assert (code, out, torch.get_num_threads()) == (0, expected, 1)
    finally:
        torch.set_num_threads(threads)
    assert re.search(r"tokens/s; [1-9]\d* of \d+ drafted tokens accepted\n$", err)
    _, out, err = run("generate", folder, "Hi", *options[:2], "--draft=none")
    assert (out, "drafted" in err) == (expected, False)
    assert "the cache has 2.0 MB" in run("generate", folder, "a" * 9000, *options[:3])[2]


def test_a_cache_of_8_bits_takes_a_longer_prompt(run, saved):
    def fits(length, bits):
        options = ["--max-new-tokens=1", "--cache-size=500kB", f"--cache-bits={bits}"]
        return run("generate", saved[0], "a" * length, *options)[0] == 0

    too_long = next(length for length in (400, 600, 900, 1300, 1900, 2800) if not fits(length, 16))
    assert fits(too_long, 8)


def test_a_draft_with_other_tokens_is_refused_by_name(run, saved, tmp_path):
    chat_model.save(tmp_path)
    text = (tmp_path / "tokenizer.json").read_text(encoding="utf-8")
    (tmp_path / "tokenizer.json").write_text(text.replace('"a": 97', '"aa": 97'), encoding="utf-8")
    code, _, err = run("generate", saved[0], "Hi", "--draft", tmp_path)
    assert (code, f"the draft {tmp_path} has other tokens" in err) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_and_a_schema_from_files(run, saved, tmp_path, encoding):
    template, schema = tmp_path / "template", tmp_path / "schema"
    template.write_text("é {{ messages[0].content }}\n", encoding)
    schema.write_text('{"enum": ["é"]}', encoding)
    found = run("generate", saved[0], "Hi", *OPTIONS, "--chat-template", template)[1]
    assert found == greedy(saved[1], list("é Hi".encode()), 8) + "\n"
    assert run("generate", saved[0], "Hi", "--json-schema", schema)[:2] == (0, '"é"\n')
    code, _, err = run("generate", saved[0], "Hi", "--json-schema", schema, "--max-new-tokens=2")
    assert (code, "cut off by --max-new-tokens" in err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "Hi", "--cache-size=lots"], "--cache-size must be a size such as 4GB"),
        (["generate", "Hi", "--cache-bits=4"], "--cache-bits must be 16 or 8"),
        (["generate", "Hi", "--json-schema", __file__], "the schema is not JSON"),
        (["generate", "Hi", "--chat-template=missing.jinja"], "missing.jinja"),
        (["chat", "--reasoning-effort=high"], "does not reason"),
        (["serve", "--allow-origin=example.com"], "must be like https://example.com"),
        (["serve", "--api-key="], "--api-key must be"),
    ],
)
def test_a_bad_option_is_found_before_the_model_loads(run, saved, arguments, message):
    code, out, err = run(arguments[0], saved[0], *arguments[1:])
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_serve_refuses_a_model_that_takes_no_text(run, tmp_path):
    config = transformers.WhisperConfig(d_model=48, encoder_layers=1, decoder_layers=1)
    config.update({"encoder_ffn_dim": 16, "decoder_ffn_dim": 16})
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    code, _, err = run("serve", tmp_path, "--port=0")
    assert (code, "is a WhisperForConditionalGeneration; name a language" in err) == (1, True)


def test_reasoning_goes_to_stderr(run, tmp_path):
    code, out, err = run("generate", scripted.save(tmp_path), "Hi")
    assert (code, out, scripted.THOUGHT in err) == (0, scripted.TEXT + "\n", True)
