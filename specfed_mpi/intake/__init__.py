"""Turns prompts into requests. A prompt that cannot run becomes a request with an error."""
