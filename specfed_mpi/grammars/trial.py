"""Tries a grammar in another process first, where it has limited time, memory and stack.

llguidance bounds most of its work, but a long chain of rules overflows the stack and so ends the
process. Run as a script, this file is that other process. It imports nothing from the package.
"""

import atexit
import json
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import GrammarParser, gbnf_to_lark, resolve

MOST_SECONDS = 2  # These are seconds of a processor's time, so a busy machine refuses no more.
_MOST_BYTES = 2**31
_STACK_BYTES = 2**21  # Python's threads usually have four times as much.
_KEPT_RESULTS = 64
_lock = threading.Lock()


@cache
def _process() -> subprocess.Popen[bytes]:
    """It ends when its input closes. In a session of its own, it hears no Ctrl-C."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(process.kill)
    return process


@lru_cache(_KEPT_RESULTS)
def _tried(grammar: str, id_limit: int | None) -> Any:
    """Returns None if the other process has died of the grammar."""
    with _lock:
        process = _process()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps([grammar, id_limit]).encode() + b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
        except BaseException:  # Its next reply could be taken for that of another grammar.
            _end(process)
            raise
        if not line:
            _end(process)
        return json.loads(line) if line else None


def _end(process: subprocess.Popen[bytes]) -> None:
    _process.cache_clear()
    atexit.unregister(process.kill)
    process.kill()
    process.communicate()


def is_safe_to_compile(grammar: str, id_limit: int) -> bool:
    """A safe grammar may still have errors. `id_limit` is one above the highest token id."""
    return bool(_tried(grammar, id_limit))


def lark_from_gbnf(source: str) -> str | None:
    """Returns None if that costs too much, and raises ValueError if the source is malformed."""
    result = _tried(source, None)
    if result and "error" in result:
        raise ValueError(result["error"])
    return str(result["lark"]) if result else None


class _Symbols(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return list(text)


@cache
def _tokenizer(id_limit: int) -> LLTokenizer:
    """A grammar may name tokens by their ids, so there are as many as the real tokenizer has."""
    tokens = [bytes([min(number, 0xFF)]) for number in range(max(id_limit, 2**8))]
    symbols = _Symbols(tokens=tokens, bos_token_id=None, eos_token_id=0xFF)
    return LLTokenizer(TokenizerWrapper(symbols), slices=[])


def _converted(source: str) -> dict[str, str]:
    """A grammar without recursion becomes one terminal.

    Each terminal takes all the text that it can, so `word "s"` could otherwise never end.
    """
    try:
        lark, rules = gbnf_to_lark(source), GrammarParser().parse(source)
        resolve(rules)
    except Exception as error:  # The converter has no error class of its own.
        return {"error": str(error)}
    if rules["start"].alternatives.is_terminal():
        lark = re.sub(r"^start:", "start: ROOT\nROOT:", lark, count=1, flags=re.M)
    return {"lark": lark}


def _try_each_line() -> None:
    for line in sys.stdin.buffer:
        grammar, id_limit = json.loads(line)
        tokenizer = id_limit and _tokenizer(id_limit)
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)  # Its signal ends the process.
        if tokenizer:
            LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()
        result = True if tokenizer else _converted(grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # A lower limit is in force already, or the system has none.
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try_each_line).start()
