"""Turns conversations into ids through a model's chat template.

The ids are those of transformers' `apply_chat_template`, except that a message which spells a special token
keeps it as text. For that, the template's own markers get names that no text holds.
"""

import json
import os
import re
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any

import tokenizers

from cite_megatron.dataset.tokens.tokenizer import is_special, load_with_transformers
from cite_megatron.errors import InputError, one_line
from cite_megatron.folders.digests import digest, fingerprint

_DATE = datetime(2024, 7, 26)  # the one that Llama 3's template falls back on
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FILES = ("*token*", "chat_template.*", "additional_chat_templates/*")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OPENING_TOKENS = 16  # a prompt may end by opening a thought, which a stored answer lacks

Sample = tuple[list[int], int]  # tokens, and the place of the first that has a loss


def chat_fingerprint(model: Path) -> str:
    """Of the files in a model's folder that can hold its chat template and its special tokens."""
    files = sorted({file for pattern in _FILES for file in model.glob(pattern) if file.is_file()})
    return fingerprint([[file.name, digest(file)] for file in files])


def dated_template(tokenizer: Any) -> str:
    """Its chat template with a fixed date, since Llama 3.2's and SmolLM3's write today's."""
    return _TODAY.sub(lambda call: call[1] + _DATE.strftime(call[2]) + call[1], tokenizer.get_chat_template())


class ChatEncoder:
    def __init__(self, model: Path, template: Any = None) -> None:
        """`template` takes the place of the model's own."""
        self._loaded = load_with_transformers(model)
        self._loaded.chat_template = template or self._loaded.chat_template
        rules = json.loads(self._loaded.backend_tokenizer.to_str())
        rules.update(truncation=None, padding=None, post_processor=None)
        added, nonce = rules["added_tokens"], secrets.token_hex(8)
        self._aliases = {each["content"]: f"{nonce}{each['id']}x" for each in added if is_special(each)}
        # A marker and a message's spelling of it change places, so one substitution serves both ways.
        self._swaps = self._aliases | {alias: marker for marker, alias in self._aliases.items()}
        self._swapped = re.compile("|".join(map(re.escape, sorted(self._swaps, key=len, reverse=True))))
        for each in added:
            each["content"] = self._aliases.get(each["content"], each["content"])
        self._library = tokenizers.Tokenizer.from_str(json.dumps(rules))
        # The library numbers the renamed tokens anew.
        self._ids = {self._library.token_to_id(each["content"]): each["id"] for each in added}

    def render(self, messages: list[Any], place: str, prompt: bool = False) -> str:
        """The conversation as `encode` takes it. A `prompt` ends where the next answer begins."""
        if not self._loaded.chat_template:
            raise InputError(f"{place}: is a conversation, and the model has no chat template; give text")
        try:
            hidden = [self._swap(_checked(message)) for message in messages]
            template = dated_template(self._loaded)
            text = self._loaded.apply_chat_template(
                hidden, chat_template=template, tokenize=False, add_generation_prompt=prompt
            )
            text.encode()  # half a surrogate pair
        except Exception as error:  # a template may raise anything
            cause = one_line(error)
            raise InputError(f"{place}: the chat template cannot take this conversation: {cause}") from None
        for message in hidden:
            # A template may trim a message, or drop its reasoning, so only its last word is looked for.
            if not all(word in text for word in re.findall(r"\w+", message["content"])[-1:]):
                raise InputError(f"{place}: the chat template drops the {message['role']} message; remove it")
        return self._swap(text)

    def encode(self, rendered: list[str]) -> list[list[int]]:
        encoded = self._library.encode_batch_fast(rendered, add_special_tokens=False)
        return [[self._ids.get(id, id) for id in each.ids] for each in encoded]

    def answers(self, messages: list[Any], place: str) -> list[Sample]:
        """One sample for each of the assistant's turns, with all that was said before it.

        A template may write earlier turns otherwise than the last, so one sample cannot stand for them all.
        """
        self.render(messages, place)
        samples = []
        for at in range(1, len(messages)):
            if messages[at]["role"] == "assistant":
                texts = [
                    self.render(messages[:at], place, prompt=True),
                    self.render(messages[: at + 1], place),
                ]
                prompt, whole = self.encode(texts)
                start = len(os.path.commonprefix([prompt, whole]))
                if not max(1, len(prompt) - _OPENING_TOKENS) <= start < len(whole):
                    raise InputError(
                        f"{place}: the chat template does not write message {at + 1} after its own prompt, "
                        "so the answer cannot be told from the rest; remove the conversation"
                    )
                samples.append((whole, start))
        if not samples:
            raise InputError(f"{place}: the assistant answers nothing in it; add an answer, or remove it")
        return samples

    def _swap(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._swap(key): self._swap(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._swap, value))
        if isinstance(value, str) and self._swaps:
            return self._swapped.sub(lambda found: self._swaps[found[0]], value)
        return value


def _checked(message: Any) -> dict[str, Any]:
    """Without its nulls, since Parquet gives every message the keys of all the others."""
    if isinstance(message, dict):
        message = {key: value for key, value in message.items() if value is not None}
        if "tool_calls" in message:
            message.setdefault("content", "")
        if message.get("role") in _ROLES and isinstance(message.get("content"), str):
            return message
    raise ValueError(f"each message needs text in `content`, and a `role` among {', '.join(_ROLES)}")
