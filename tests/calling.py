"""Chat templates that show a format of reasoning and tool calls, and tiny models that have them."""

import tiny

# By format, how a model writes one call. Each text holds the marks that real templates have.
CALLS = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>',
    "xml": "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>",
    "llama": '{"name": "f", "parameters": {"x": 1}}',
    "mistral list": '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1}}]',
    "mistral args": '[TOOL_CALLS]f[ARGS]{"x": 1}',
    "gemma": "<|tool_call>call:f{x:1}<tool_call|>",
    "unknown": "",
}
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # These are tokens 300 to 303.


def template(calls, thinks=True):
    """The generation prompt ends in the argument `start`. `enable_thinking` opens a block."""
    marks = CALLS[calls] + "<|start_header_id|>" * (calls == "llama") + "<think>" * thinks
    return (
        f"{{# {marks} #}}"
        "<s>{% for tool in tools or [] %}{{ (tool.function or tool).name }} {% endfor %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{{ start }}"
        "{% if enable_thinking %}<think>{% endif %}{% endif %}"
    )


def tokenizer(calls, thinks=True):
    made = tiny.byte_tokenizer(template(calls, thinks))
    made.add_tokens(MARKS)
    return made


def save_caller(folder, calls="hermes", nudge=0, thinks=True):
    return tiny.save(folder, tiny.build(nudge=nudge, vocab_size=304), tokenizer(calls, thinks))
