"""An ensemble behind OpenAI's API. It reaches the engine only through the library's calls."""
