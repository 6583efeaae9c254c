"""Constraints, tools and reasoning through the server, as OpenAI's client and LangChain use it."""

import json
import socket
from typing import Literal

import jsonschema
import openai
import pytest
import serving
import tiny
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field
from test_docs import snippets

from specfed_mpi.library.service import Service

# This template writes calls in Hermes' format, and leaves the reasoning open if it is asked to.
TEMPLATE = (
    "<s>{% for t in tools or [] %}[tool]{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>\n"
    "{% if not think %}\n</think>\n\n{% endif %}{% endif %}"
)
END_OF_THOUGHT = 300
QUESTION = [{"role": "user", "content": "the fox"}]


class Animal(BaseModel):
    """An animal that the text names."""

    kind: Literal["fox", "dog"]
    legs: int = Field(ge=0, le=4)
    name: str = Field(pattern="^[a-zü]{1,6}$")


class Add(BaseModel):
    a: int = Field(ge=0, le=99)
    b: int = Field(ge=0, le=99)


TOOLS = [openai.pydantic_function_tool(Add, name="add"), openai.pydantic_function_tool(Animal)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    tokenizer, folder = tiny.byte_tokenizer(TEMPLATE), tmp_path_factory.mktemp("tools")
    tokenizer.add_tokens(["</think>"])
    models = (tiny.build(nudge=n, vocab_size=301, max_position_embeddings=1024) for n in (1, 2))
    workers = [tiny.save(folder / str(n), model, tokenizer) for n, model in enumerate(models)]
    with serving.in_process(workers=workers, max_new_tokens=200) as served:
        yield served
    assert not served.error


def streamed(served, **options):
    """Returns the completion that OpenAI's client puts together from the chunks."""
    with served.client.chat.completions.stream(model="ensemble", **options) as stream:
        return stream.get_final_completion()


def test_the_clients_parse_gives_a_model_whole_and_streamed(served):
    options = {"messages": QUESTION, "response_format": Animal, "seed": 1, "n": 3}
    whole = served.client.chat.completions.parse(model="ensemble", **options)
    animals = [choice.message.parsed for choice in whole.choices]
    assert all(isinstance(animal, Animal) for animal in animals) and animals[0] != animals[1]
    assert [choice.message.parsed for choice in streamed(served, **options).choices] == animals
    with pytest.raises(openai.LengthFinishReasonError):
        served.client.chat.completions.parse(model="ensemble", **options, max_tokens=3)


def test_the_manuals_example(served, capsys):
    (snippet,) = snippets("docs/server.md", "python")
    exec(snippet.replace("http://127.0.0.1:8000/v1", served.url), {})
    assert capsys.readouterr().out.endswith("[0.25, 0.75]\n")


def test_choices_come_with_their_probabilities(served):
    (choice,) = served.chat("a", extra_body={"structured_outputs": {"choice": ["x", "y"]}}).choices
    chances = choice.choice_probabilities
    assert choice.message.content in chances and sum(chances.values()) == pytest.approx(1)


def test_reasoning_is_kept_apart_from_the_answer(served):
    options = {"messages": QUESTION, "response_format": Animal, "seed": 2, "n": 4}
    options["extra_body"] = {"chat_template_kwargs": {"think": True}}
    options["logit_bias"] = {END_OF_THOUGHT: 3}
    whole = served.client.chat.completions.parse(model="ensemble", **options)
    found = [(c.message.parsed, getattr(c.message, "reasoning", "")) for c in whole.choices]
    assert all(animal and "think>" not in thought for animal, thought in found)
    assert sum(len(thought) for _, thought in found) > 20
    joined = [choice.message for choice in streamed(served, **options).choices]
    assert [(m.parsed, getattr(m, "reasoning_content", "")) for m in joined] == found


@pytest.mark.parametrize("streams", [False, True])
def test_a_loop_of_tool_calls(served, streams, monkeypatch):
    read, requests = [], Service._requests

    def spy(service, prompts):
        read.append(service._intake().render(prompts[0]).popitem()[1])
        return requests(service, prompts)

    def ask(**options):
        options |= {"messages": messages, "tools": TOOLS, "seed": 3}
        whole = served.client.chat.completions.create
        (choice,) = (
            streamed(served, **options) if streams else whole(model="ensemble", **options)
        ).choices
        messages.append(choice.message)
        return choice

    monkeypatch.setattr(Service, "_requests", spy)
    messages, schemas = [*QUESTION], {t["function"]["name"]: t["function"] for t in TOOLS}
    for wanted in ({"type": "function", "function": {"name": "add"}}, "required"):
        choice = ask(tool_choice=wanted, parallel_tool_calls=False)
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        assert wanted == "required" or call.function.name == "add"
        arguments = json.loads(call.function.arguments)
        jsonschema.validate(arguments, schemas[call.function.name]["parameters"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"of {call.id}"})
    assert not ask(tool_choice="none", extra_body={"regex": "[a-z]{3}"}).message.tool_calls
    first, second = (message["tool_call_id"] for message in messages[2:5:2])
    assert first != second and read[-1].count("<tool_call>") == 2
    assert f"[tool]of {first}" in read[-1] and f"[tool]of {second}" in read[-1]


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_langchain(served):
    @tool(args_schema=Add)
    def add(a, b):
        """Adds two numbers."""
        return a + b

    plain = {"http_client": openai.DefaultHttpxClient(verify=False)}
    model = ChatOpenAI(model="ensemble", base_url=served.url, api_key="none", seed=4, **plain)
    for method in ("json_schema", "function_calling"):
        structured = model.with_structured_output(Animal, method=method)
        assert isinstance(animal := structured.invoke("the fox"), Animal)
        assert list(structured.stream("the fox"))[-1] == animal
    reply = model.bind_tools([add], tool_choice="add").invoke("the fox")
    (call,) = reply.tool_calls
    result = add.invoke(call)
    assert result.content == str(sum(call["args"].values()))
    last = model.bind_tools([add]).invoke([HumanMessage("the fox"), reply, result], max_tokens=4)
    assert last.usage_metadata["output_tokens"] == 4


def test_a_constraint_reads_no_file_and_fetches_nothing(served, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"const": "secret"}')
    (grammar := tmp_path / "grammar.lark").write_text('start: "secret"')
    with socket.create_server(("127.0.0.1", 0)) as door:
        url = f"http://127.0.0.1:{door.getsockname()[1]}/schema.json"
        for extra, cause in [
            ({"json_schema": str(file)}, "should be JSON"),
            ({"grammar": str(grammar)}, "grammar|constraint"),
            ({"json_schema": {"$ref": file.as_uri()}}, "cannot be enforced"),
            ({"json_schema": {"$ref": url}}, "cannot be enforced"),
            ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
            ({"json_schema": {"enum": list(map(str, range(60_000)))}}, "limit is"),
            ({"tools": TOOLS, "tool_choice": "subtract"}, "not among the tools"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                served.chat("a", extra_body=extra)
        door.setblocking(False)
        with pytest.raises(BlockingIOError):
            door.accept()
