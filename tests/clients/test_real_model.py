"""Clients against SmolLM2-135M, which keeps to a schema only because it is held to it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pydantic_ai
import pytest
import torch
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from server.running import KEY, serving
from text.chat_model import user
from transformers import AutoTokenizer

import bitlathe

NAME, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of Italy?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    command = ["quantize", NAME, folder / "smol", "--bits=4", "--calibration=none"]
    subprocess.run([sys.executable, "-m", "bitlathe", *command], check=True)
    with serving(folder / "smol", folder / "log") as server:
        yield server


class Capital(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]
    is_large: bool


def test_openai(server):
    client, given = server.client, {"model": "smol", "temperature": 0}
    answer = client.chat.completions.parse(
        **given, messages=[user(QUESTION)], response_format=Capital
    )
    assert answer.choices[0].message.parsed.city == "Rome"
    with client.responses.stream(**given, input=QUESTION, max_output_tokens=12) as stream:
        text = "".join(it.delta for it in stream if it.type == "response.output_text.delta")
        assert stream.get_final_response().output_text == text
    assert "Rome" in text


def test_pydantic_ais_output_type_is_a_forced_tool(server):
    model = OpenAIChatModel("smol", provider=OpenAIProvider(f"{server.url}/v1", KEY))
    agent = pydantic_ai.Agent(model, output_type=Capital, model_settings={"temperature": 0})
    assert isinstance(agent.run_sync(QUESTION).output, Capital)


def closed(**properties):
    fields = {"properties": properties, "required": list(properties)}
    return {"type": "object", **fields, "additionalProperties": False}


WORD, DIGIT = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": -3, "maximum": 9}
TREE = closed(name=WORD, kids={"type": "array", "items": {"$ref": "#"}, "maxItems": 1})
SCHEMAS = [
    {"type": "object"},
    {"type": "boolean"},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"enum": ["é", '"', "🙂", None, 1.5, [1]]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    {"anyOf": [closed(a=DIGIT), closed(b=WORD), {"type": "null"}]},
    {"oneOf": [closed(kind={"const": "a"}, x=DIGIT), closed(kind={"const": "b"})]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 6}]},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"type": "object", "properties": {"a": WORD, "b": DIGIT}, "required": ["b"]},
    closed(**{"<|im_end|>": WORD, "ключ": {"type": ["integer", "null"]}}),
    closed(text={"type": "string"}),
    closed(inner=closed(inner=closed(value=DIGIT))),
    TREE,
    Capital.model_json_schema(),
]


def test_200_sampled_answers_fit_their_schemas_or_end_by_length(server):
    def ask(schema):
        format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        body = {"messages": [user("Describe Rome in JSON.")], "response_format": format}
        body |= {"n": 10, "seed": 0, "temperature": 1, "top_k": 0, "max_tokens": 48}
        return [(schema, it) for it in server.answer("/v1/chat/completions", body)["choices"]]

    with ThreadPoolExecutor(2) as pool:
        answers = [each for some in pool.map(ask, SCHEMAS) for each in some]
    whole = [(schema, it) for schema, it in answers if it["finish_reason"] != "length"]
    print(f"{len(whole)} of {len(answers)} are whole")
    assert len(answers) == 200
    assert len(whole) > 140
    for schema, choice in whole:
        value = json.loads(choice["message"]["content"])
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


FACTS = [
    ("The capital of Italy is", ["Rome", "Oslo", "a fish"]),
    ("The capital of France is", ["Paris", "Lyon", "Berlin"]),
    ("Two plus two is", ["four", "twenty-two", "five"]),
    ("Water freezes at", ["0 °C", "100 °C", "noon"]),
    ("The author of Hamlet is", ["Shakespeare", "Dickens", "unknown"]),
    ("The capital of Australia is", ["Canberra", "Sydney", "Melbourne"]),
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "continue": {
        "output_type": "generate_until",
        "doc_to_target": "{{ choices[0] }}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 2},
        "filter_list": [
            {
                "name": "bare",
                "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """It runs the harness on a server, and on that server's model in Python."""
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    data = tmp_path / "facts.json"
    data.write_text(json.dumps([{"text": text, "choices": some} for text, some in FACTS]))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    shared |= {"test_split": "test", "doc_to_text": "text"}

    def run(model, **options):
        tasks = [shared | task | {"task": name} for name, task in TASKS.items()]
        manager = TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(
            model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
        )

    def both(server, **options):
        arguments = {"model": server.name, "base_url": f"{server.url}/v1/completions"}
        model = bitlathe.load(server.name, dtype=torch.float32, **options)
        local = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(server.name))
        return run("local-completions", model_args=arguments), run(local)

    return both


def test_lm_evaluation_harness_scores_it_as_it_does_in_python(server, evaluate):
    served, local = evaluate(server)
    assert served["results"] == local["results"]
    assert served["results"]["choose"]["acc,none"] > 0.5


def test_with_exact_its_likelihoods_are_the_same_too(server, evaluate, tmp_path):
    """By default each rounds its own activations, which moves a likelihood by up to 0.2."""
    with serving(server.name, tmp_path / "log", "--exact") as exact:
        ours, theirs = (
            [value for each in it["samples"]["choose"] for value, _ in each["filtered_resps"]]
            for it in evaluate(exact, exact=True)
        )
    assert len(ours) == 18
    assert ours == pytest.approx(theirs, abs=0.002)
