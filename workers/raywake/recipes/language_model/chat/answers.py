"""Tokenizes a chat with the tokenizer's template, and finds the tokens of its answers.

An answer is what the template writes for the chat up to its end, beyond what it writes to ask for it. So no
generation markers are needed, and each answer is learned after just the text that will prompt it.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np

from raywake import InputError
from raywake.recipes.language_model.chat.reading import Chat, Message

OTHER_TEMPLATE = "Change the chat, or give task.tokenizer a folder with another chat_template.jinja."
JOINED = (
    "one token holds both the end of the prompt and the start of the answer. Put a space or a line end "
    "between the two."
)
NO_PROMPT = "the prompt is empty, so nothing leads to the answer's first token. Add one."


class Marked(NamedTuple):
    """One sequence for the model."""

    tokens: np.ndarray
    learned: np.ndarray  # for each token, whether it is of an answer


def marked(chat: Chat, tokenizer: Any) -> list[Marked]:
    """One sequence, unless the template rewrites earlier turns, as those do that drop past reasoning.

    An answer that the later text does not hold as it was then gets a sequence that ends with it.
    """
    if not chat.answers:
        raise InputError(f"{chat.where}: there is no completion or assistant's message to learn. Remove it.")
    texts = [text for at in reversed(chat.answers) for text in _around(chat, at, tokenizer)]
    encoded = _encoded(chat, texts, tokenizer)
    found: list[Marked] = []
    for at, before, through in zip(reversed(chat.answers), encoded[::2], encoded[1::2], strict=True):
        if not _is_templated(chat, tokenizer):
            through = np.append(through, np.uint32(tokenizer.eos_token_id))
        start = _shared(before, through)
        # Tokenizers join a space to the word after it, and that token is then the answer's.
        if tokenizer.decode(before[start:].tolist()).strip() or not 0 < start < len(through):
            raise InputError(f"{chat.where}, message {at + 1}: {JOINED if len(before) else NO_PROMPT}")
        if not found or _shared(through, found[-1].tokens) < len(through):
            found.append(Marked(through, np.zeros(len(through), bool)))
        found[-1].learned[start : len(through)] = True
    return found[::-1]


def prompt_tokens(chat: Chat, tokenizer: Any) -> list[int]:
    """The tokens that ask for the next answer."""
    return _encoded(chat, [_prompt(chat, len(chat.messages), tokenizer)], tokenizer)[0].tolist()


def end_of_turn(tokenizer: Any) -> list[int]:
    """The first special token after an answer, if the template has one. It may not be the EOS token."""
    if not tokenizer.chat_template:
        return []
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
    after = _rendered(Chat("task.tokenizer", messages, [1], {}), 2, tokenizer).rpartition("Goodbye")[2]
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return [token for token in tokenizer.encode(after, add_special_tokens=False) if token in special][:1]


def _is_templated(chat: Chat, tokenizer: Any) -> bool:
    if not tokenizer.chat_template and not (chat.is_plain_pair and tokenizer.eos_token_id is not None):
        lacks = "no chat template" + (" and no end-of-sequence token" if chat.is_plain_pair else "")
        raise InputError(
            f"{chat.where} is a chat, but the tokenizer has {lacks}. Choose an instruction-tuned "
            "task.model, or give task.tokenizer a folder with a chat_template.jinja."
        )
    return bool(tokenizer.chat_template)


def _prompt(chat: Chat, count: int, tokenizer: Any) -> str:
    if _is_templated(chat, tokenizer):
        return _rendered(chat, count, tokenizer, asks=True)
    return chat.messages[0]["content"]


def _around(chat: Chat, at: int, tokenizer: Any) -> tuple[str, str]:
    """The text before an answer, and the text up to its end."""
    where, message = f"{chat.where}, message {at + 1}", chat.messages[at]
    if not at:
        raise InputError(f'{where}: an answer needs a message before it. Add one, or give it "weight": 0.')
    before = _prompt(chat, at, tokenizer)
    if not _is_templated(chat, tokenizer):
        return before, before + message["content"]
    through = _rendered(chat, at + 1, tokenizer)
    answer = through[len(before) :]
    if not through.startswith(before):
        rest = before[len(_common_start(before, through)) :]
        problem = f"the template's prompt for it has {rest!r:.60}, which the chat with the answer lacks"
    elif lost := next((part for part in _parts(message) if _squeezed(part) not in _squeezed(answer)), None):
        problem = f"the template leaves out or changes {lost!r:.60}"
    elif _starts_with_header(message, answer) and before == _rendered(chat, at, tokenizer):
        problem = "the template has no generation prompt, to show where its own text ends"
    elif _ends_with_header(message, before, answer) and before == _rendered(chat, at, tokenizer):
        problem = "the template writes its generation prompt after every chat"
    else:
        return before, through
    raise InputError(f"{where}: this answer's tokens cannot be found, since {problem}. {OTHER_TEMPLATE}")


def _parts(message: Message) -> list[str]:
    return [message["content"], *(call["function"]["name"] for call in message.get("tool_calls", ()))]


def _starts_with_header(message: Message, answer: str) -> bool:
    is_just_text = message.keys() == {"role", "content"}
    return is_just_text and not _squeezed(answer).startswith(_squeezed(message["content"]))


def _ends_with_header(message: Message, before: str, answer: str) -> bool:
    after = _squeezed(answer).rpartition(_squeezed(message["content"]) or " ")[2]
    return "assistant" in _common_start(after[::-1], _squeezed(before)[::-1])[::-1].lower()


def _common_start(a: str, b: str) -> str:
    return a[: _shared(np.array([*a], str), np.array([*b], str))]


def _squeezed(text: str) -> str:
    """Templates trim and add white space."""
    return "".join(text.split())


def _rendered(chat: Chat, count: int, tokenizer: Any, asks: bool = False) -> str:
    render = tokenizer.apply_chat_template
    if chat.options and (
        taken := chat.options.keys() & inspect.signature(render).parameters.keys() - {"tools"}
    ):
        raise InputError(f"{chat.where}: {min(taken)} is no variable of a template. Remove it.")
    try:
        return render(chat.messages[:count], tokenize=False, add_generation_prompt=asks, **chat.options)
    except Exception as error:  # a template is a program, and can raise any error
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"{chat.where}: the chat template fails ({reason}). {OTHER_TEMPLATE}") from None


def _encoded(chat: Chat, texts: list[str], tokenizer: Any) -> list[np.ndarray]:
    """A template writes the special tokens itself. Plain text gets any BOS that the tokenizer adds."""
    start = []
    if not _is_templated(chat, tokenizer) and tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        start = [tokenizer.bos_token_id]
    rows = tokenizer(texts, add_special_tokens=False, verbose=False, return_attention_mask=False)["input_ids"]
    return [np.array(start + row, np.uint32) for row in rows]


def _shared(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the start that both have."""
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length
