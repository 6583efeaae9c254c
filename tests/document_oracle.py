"""A federation with documents by its definition: plain transformers, nothing from specfed_mpi."""

import numpy as np
import oracle

TEMPLATE = "{passage}\n\nQuestion: {question}"


def prompt_of(question, passage, history=()):
    content = TEMPLATE.format(passage=passage, question=question) if passage else question
    return [*history, {"role": "user", "content": content}]


def question_logprob(name, messages, question):
    """Sums over the tokens that cover the question's characters in the rendered prompt."""
    tokenizer = oracle.load(name)[1]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    start, tokens = text.rindex(question), encoded["input_ids"]
    logs = oracle.logits(name, tokens)[:, : len(tokenizer)].double().log_softmax(-1)
    return sum(
        logs[n - 1, tokens[n]].item()
        for n, (first, last) in enumerate(encoded["offset_mapping"])
        if last > start and first < start + len(question)
    )


def weights(workers, prompts, question, priors=None):
    logs = np.array(
        [question_logprob(*pair, question) for pair in zip(workers, prompts, strict=True)]
    )
    shares = np.array(priors or [1] * len(workers)) * np.exp(logs - logs.max())
    shares[shares < 0.01 * shares.max()] = 0
    return shares / shares.sum()


def distribution(workers, prompts, shares, tokens):
    pairs = zip(workers, prompts, strict=True)
    return shares @ [oracle.distribution(name, prompt, tokens) for name, prompt in pairs]


def generate(workers, prompts, shares, index, sample=0, *, limit, ends=(1,)):
    tokens = []
    while len(tokens) < limit and not (tokens and tokens[-1] in ends):
        p = distribution(workers, prompts, shares, tokens)
        tokens.append(
            int(np.argmax(p / oracle.noise(0, index, sample, len(tokens), range(len(p)))))
        )
    return tokens
