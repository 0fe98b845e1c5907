"""Agent libraries, each with its own defaults, against a model that calls a tool by its script."""

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from server import scripted
from server.running import KEY, serving
from text.chat_model import user

QUESTION, ANSWER = "What is the weather in Rome?", "It is sunny."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with serving(scripted.save(folder / "chat"), folder / "log") as server:
        yield server


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Tells the weather."""
        weather.asked.append(city)
        return "Sun"

    weather.asked = []
    return weather


def test_anthropic(server):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    given = {"model": "chat", "tools": [{"name": "weather", "input_schema": schema}]}
    with anthropic.Anthropic(base_url=server.url, api_key=KEY) as client:
        with client.messages.stream(**given, max_tokens=99, messages=[user(QUESTION)]) as stream:
            first = stream.get_final_message()
        thought, call = first.content
        assert (thought.thinking, call.name, call.input) == (
            scripted.DOUBT,
            "weather",
            {"city": "Rome"},
        )
        assert first.stop_reason == "tool_use"

        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sun"}
        given["messages"] = [
            user(QUESTION),
            {"role": "assistant", "content": first.content},
            user([result]),
        ]
        second = client.messages.create(**given, max_tokens=99)
        type(second).model_validate(second.to_dict())
        assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
        count = client.messages.count_tokens(**given).input_tokens
        assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens
        assert [card.id for card in client.models.list()] == [server.name]
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.count_tokens(**given)


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.anyio
async def test_openai_agents(server, weather, kind, is_streamed):
    agents.set_tracing_disabled(True)  # or it would send each run to OpenAI
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        tools = [agents.function_tool(weather)]
        agent = agents.Agent(
            "Forecaster", instructions="Be brief.", model=kind("chat", client), tools=tools
        )
        if is_streamed:
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, QUESTION)
    assert (result.final_output, weather.asked) == (ANSWER, ["Rome"])


@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.anyio
async def test_pydantic_ai(server, weather, kind, is_streamed):
    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY)
    agent = pydantic_ai.Agent(kind("chat", provider=provider), tools=[weather])
    if is_streamed:
        async with agent.run_stream(QUESTION) as result:
            output = await result.get_output()
    else:
        output = (await agent.run(QUESTION)).output
    assert (output, weather.asked) == (ANSWER, ["Rome"])


@pytest.fixture
def anyio_backend():
    return "asyncio"
