"""The parts of a chat model's reply: its reasoning, its content and its tool calls."""
