"""Each framework is given only a base URL and a model's name. Run these through __main__.py."""

import asyncio
import json
import os

import agents
import dspy
import litellm
import pydantic
import pydantic_ai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

URL, MODEL = os.environ["GATEWAY_URL"], os.environ["GATEWAY_MODEL"]
OPENAI_URL = f"{URL}/v1"
os.environ |= {"OPENAI_BASE_URL": OPENAI_URL, "ANTHROPIC_BASE_URL": URL}

WEATHER_QUESTION = "Use the tool to find the weather in Paris."
PERSON_QUESTION = "Ada is 36 years old. Give her name and age."
cities = []


class Person(pydantic.BaseModel):
    name: str
    age: int


ADA = Person(name="Ada", age=36)


def weather(city: str) -> str:
    """Returns the weather in a city."""
    cities.append(city)
    return "sunny"


def assert_round_trip(streamed_text):
    called, cities[:] = cities[:], []
    assert called == ["Paris"] and "sunny" in streamed_text.lower()


def test_openai_agents():
    async def run():
        agent = agents.Agent(name="a", model=MODEL, tools=[agents.function_tool(weather)])
        events = [
            it async for it in agents.Runner.run_streamed(agent, WEATHER_QUESTION).stream_events()
        ]
        raw = [it.data for it in events if it.type == "raw_response_event"]
        assert_round_trip(
            "".join(it.delta for it in raw if it.type == "response.output_text.delta")
        )
        agent = agents.Agent(name="a", model=MODEL, output_type=Person)
        assert (await agents.Runner.run(agent, PERSON_QUESTION)).final_output == ADA

    asyncio.run(run())


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(provider):
    async def run():
        model = f"{provider}:{MODEL}"
        async with pydantic_ai.Agent(model, tools=[weather]).run_stream(WEATHER_QUESTION) as result:
            assert_round_trip("".join([it async for it in result.stream_text(delta=True)]))
        result = await pydantic_ai.Agent(model, output_type=Person).run(PERSON_QUESTION)
        assert result.output == ADA

    asyncio.run(run())


@pytest.mark.parametrize(
    ("kind", "options"),
    [(ChatOpenAI, {}), (ChatOpenAI, {"use_responses_api": True}), (ChatAnthropic, {})],
    ids=["chat", "responses", "messages"],
)
def test_langchain(kind, options):
    def stream(messages):
        first, *rest = model.bind_tools([function]).stream(messages)
        return sum(rest, first)

    model, function = kind(model=MODEL, **options), tool(weather)
    messages = [HumanMessage(WEATHER_QUESTION)]
    calling = stream(messages)
    assert_round_trip(stream([*messages, calling, *map(function.invoke, calling.tool_calls)]).text)
    assert model.with_structured_output(Person).invoke(PERSON_QUESTION) == ADA


@pytest.mark.parametrize(
    ("provider", "url"),
    [("openai", OPENAI_URL), ("openai/responses", OPENAI_URL), ("anthropic", URL)],
    ids=["chat", "responses", "messages"],
)
def test_litellm(provider, url):
    def stream(messages):
        chunks = list(litellm.completion(messages=messages, tools=tools, stream=True, **options))
        return litellm.stream_chunk_builder(chunks).choices[0].message

    options = {"model": f"{provider}/{MODEL}", "api_base": url}
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": WEATHER_QUESTION}]
    messages.append(calling := stream(messages))
    for call in calling.tool_calls:
        result = weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert_round_trip(stream(messages).content)
    messages = [{"role": "user", "content": PERSON_QUESTION}]
    answer = litellm.completion(messages=messages, response_format=Person, **options)
    assert Person.model_validate_json(answer.choices[0].message.content) == ADA


def test_dspy():
    with dspy.context(lm=dspy.LM(f"openai/{MODEL}", api_base=OPENAI_URL)):
        prediction = dspy.Predict("question -> answer")(question="What is the capital of France?")
    assert "Paris" in prediction.answer
