"""The `openai` package against SmolLM2, held to what transformers gives."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import jsonschema
import openai
import pydantic
import pytest
from huggingface_hub import try_to_load_from_cache
from served import ROOT, SMOLLM2, serve

EXPECTED = json.loads((ROOT / "tests/fixtures/smollm2/served.json").read_text())
KEY = "lamp"
# SmolLM2's own template takes no tools, so the tests of calls give it this one, in Qwen3's manner.
TOOLS_TEMPLATE = """\
{% for tool in tools or [] %}<|im_start|>system
You may call {{ tool | tojson }}<|im_end|>
{% endfor %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}{% for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


class Lamp(pydantic.BaseModel):
    room: str = pydantic.Field(max_length=12)
    colour: Literal["warm", "cold"]
    watts: list[Literal[5, 40, 60]] = pydantic.Field(min_length=1, max_length=2)


@pytest.fixture(scope="module")
def client() -> Iterator[openai.OpenAI]:
    with serve(SMOLLM2, "--api-key", KEY) as server:
        yield openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def tool_client(client: openai.OpenAI, tmp_path_factory: pytest.TempPathFactory) -> Iterator[openai.OpenAI]:
    """`client` has put the model in the Hub's cache."""
    folder = tmp_path_factory.mktemp("model")
    for file in snapshot().iterdir():
        if file.name != "chat_template.jinja":
            (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text(TOOLS_TEMPLATE)
    with serve(folder) as server:
        yield openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)


def snapshot() -> Path:
    return Path(try_to_load_from_cache(SMOLLM2, "model.safetensors")).parent


def ask(client: openai.OpenAI, case: dict[str, Any], stream: bool) -> None:
    request: dict[str, Any] = {"model": "any", "messages": case["messages"], "temperature": 0}
    request |= {"max_completion_tokens": EXPECTED["max_tokens"], "logprobs": True, "top_logprobs": 2}
    request["extra_body"] = {"return_token_ids": True}
    if stream:
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        choices, usage = [chunk.choices[0] for chunk in chunks], last.usage
        text = "".join(choice.delta.content or "" for choice in choices)
    else:
        response = client.chat.completions.create(**request)
        choices, usage, text = response.choices, response.usage, response.choices[0].message.content
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    assert choices[0].prompt_token_ids == case["prompt_tokens"]
    assert [token for choice in choices for token in choice.token_ids] == case["tokens"]
    assert text == case["text"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(case["prompt_tokens"]), len(case["tokens"]))
    assert [entry.logprob for entry in entries] == pytest.approx(case["logprobs"], abs=2e-4)
    assert [entry.top_logprobs[1].logprob for entry in entries] == pytest.approx(case["runners_up"], abs=2e-4)
    assert all(entry.top_logprobs[0].logprob == entry.logprob for entry in entries)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("at_once", [1, 16])
def test_replies_are_transformers(client: openai.OpenAI, at_once: int, stream: bool) -> None:
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(lambda case: ask(client, case, stream), EXPECTED["replies"]))


def test_text_completions_are_transformers(client: openai.OpenAI) -> None:
    cases = EXPECTED["replies"][:4]
    prompts = [case["prompt_tokens"] for case in cases]
    response = client.completions.create(
        model="any", prompt=prompts, temperature=0, max_tokens=EXPECTED["max_tokens"], logprobs=0
    )
    for choice, case in zip(response.choices, cases, strict=True):
        assert choice.text == case["text"]
        assert choice.logprobs.token_logprobs == pytest.approx(case["logprobs"], abs=2e-4)


def test_every_answer_meets_its_schema(client: openai.OpenAI) -> None:
    messages = [{"role": "user", "content": "Tell me a story."}]
    response = client.chat.completions.parse(
        model="any", messages=messages, response_format=Lamp, n=16, temperature=1.5, seed=0
    )
    assert len({choice.message.content for choice in response.choices}) > 8
    for choice in response.choices:
        jsonschema.validate(json.loads(choice.message.content), Lamp.model_json_schema())
        assert isinstance(choice.message.parsed, Lamp)


def test_required_calls_validate_and_can_be_answered(tool_client: openai.OpenAI) -> None:
    messages: list[Any] = [{"role": "user", "content": "Tell me a story."}]
    request: dict[str, Any] = {"model": "any", "messages": messages, "tools": [openai.pydantic_function_tool(Lamp)]}
    forced = request | {"tool_choice": "required", "parallel_tool_calls": False, "n": 8, "temperature": 1.5, "seed": 0}
    whole = tool_client.chat.completions.create(**forced)
    with tool_client.chat.completions.stream(**forced) as stream:
        streamed = stream.get_final_completion()
    for choice in whole.choices + streamed.choices:
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "Lamp")
        jsonschema.validate(json.loads(call.function.arguments), Lamp.model_json_schema())

    for response in (whole, streamed):
        message = response.choices[0].message
        messages[1:] = [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It is on."}]
        assert tool_client.chat.completions.create(**request, max_tokens=2).choices[0].message.content


def test_errors_arrive_as_the_packages_own(client: openai.OpenAI) -> None:
    with pytest.raises(openai.BadRequestError, match="suffix"):
        client.completions.create(model="any", prompt="a", suffix="b")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert [model.id for model in client.models.list()] == [SMOLLM2]
