"""Turns a prompt and a choice into tokens, so that the choice's tokens spell the choice and nothing else.

lm-eval encodes the two together and cuts after as many tokens as the prompt has alone. That is right for
nearly every tokenizer, and is what happens here. It is wrong where the tokenizer appends an end token, or has
a token that spans the prompt's end and the choice's start.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from cite_megatron.dataset.tokens.chat import ChatEncoder, Sample, dated_template
from cite_megatron.errors import InputError, one_line
from cite_megatron.hub import fetch_model, split_revision
from cite_megatron.pretrained.files import COMPANION_FILES

# SentencePiece puts a space before a text's first word, so a choice is encoded after one of these.
_LEADS = ("\n", "0", "a")


class Encoded(NamedTuple):
    prompt: list[int]
    choice: list[int]


class ChoiceEncoder:
    def __init__(self, model: str | Path, add_bos_token: bool | None = None) -> None:
        from transformers import AutoTokenizer

        options = {} if add_bos_token is None else {"add_bos_token": add_bos_token}
        name, revision = split_revision(str(model))
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False, **options
            )
        except Exception as error:  # transformers, tokenizers and the hub share no class
            raise unloadable(model, error) from None
        self._model = model
        (plain,) = self._encode(["a"])
        if not plain:
            raise InputError(f"{model}: its tokenizer cannot be loaded; copy the tokenizer's files there")
        marked = self.tokenizer.encode("a", add_special_tokens=add_bos_token is not False)
        self.begin: list[int] = marked[: marked.index(plain[0])]

    def choices(self, requests: Sequence[tuple[str, str]], chat: bool = False) -> list[Encoded]:
        """Each request is a prompt and a choice. Special tokens are read only in a `chat`."""
        # As in lm-eval, the spaces at a prompt's end belong to the choice's first word.
        prompts = [prompt.rstrip() for prompt, _ in requests]
        texts = [prompt + choice for prompt, choice in requests]
        distinct = list(dict.fromkeys(prompts))
        alone = dict(zip(distinct, self._encode(distinct, chat), strict=True))
        encoded = []
        for prompt, text, whole in zip(prompts, texts, self._encode(texts, chat), strict=True):
            tokens = alone[prompt]
            clean_cut = whole[: len(tokens)] == tokens and len(whole) > len(tokens)
            choice = whole[len(tokens) :] if clean_cut else self._apart(text[len(prompt) :])
            begin = [] if chat and tokens[:1] == self.begin[:1] else self.begin
            encoded.append(Encoded(begin + tokens or self._start(), choice))
        return encoded

    def texts(self, texts: list[str]) -> list[Sample]:
        """A model gives no likelihood for a text's first token, unless a beginning token stands before it."""
        return [(self.begin + ids, len(self.begin) or 1) for ids in self._encode(texts)]

    def with_spans(self, text: str, *offsets: int) -> tuple[list[int], list[int]]:
        """A whole text's tokens, and for each offset the number of tokens that end at or before it."""
        encoded = self._call(text, False, return_offsets_mapping=True)
        ends = list(accumulate((end for _, end in encoded["offset_mapping"]), max))
        return self.begin + encoded["input_ids"], [len(self.begin) + bisect_right(ends, at) for at in offsets]

    def chat(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(f"{self._model}: has no chat template; leave chat_template off")
        # The template's own special tokens must be read as such, so those in a question would be too.
        for token in (each.content for each in self.tokenizer.added_tokens_decoder.values() if each.special):
            if any(token in message["content"] for message in messages):
                raise InputError(
                    f"a question holds {token}, a special token of {self._model}; "
                    "remove it, or leave chat_template off"
                )
        prompt = self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template=dated_template(self.tokenizer),
            # A choice that stands where the model would begin to think is scored at chance.
            enable_thinking=False,
            thinking=False,
        )
        # The templates of QwQ and DeepSeek-R1 have no such switch, and always open a thought.
        if add_generation_prompt and prompt.rstrip().endswith("<think>"):
            return prompt.rstrip() + "\n\n</think>\n\n"
        return prompt

    def _apart(self, choice: str) -> list[int]:
        for lead in _LEADS:
            before, whole = self._encode([lead, lead + choice])
            if whole[: len(before)] == before and len(whole) > len(before):
                return whole[len(before) :]
        if tokens := self._encode([choice])[0]:
            return tokens
        raise InputError(f"{self._model}: its tokenizer gives no token for the choice {choice!r:.60}")

    def _start(self) -> list[int]:
        """What stands for an empty prompt, since a model gives no likelihood for a text's first token."""
        first = self.tokenizer.bos_token_id
        return [self.tokenizer.eos_token_id if first is None else first]

    def _encode(self, texts: list[str], specials: bool = False) -> list[list[int]]:
        return self._call(texts, specials)["input_ids"]

    def _call(self, text: str | list[str], specials: bool, **options: bool) -> Any:
        return self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=not specials, verbose=False, **options
        )


def chat_encoder(model: str, template: Any = None) -> ChatEncoder:
    return ChatEncoder(fetch_model(model, COMPANION_FILES), template)


def unloadable(model: str | Path, error: Exception) -> InputError:
    what = "cannot be loaded" if Path(model).is_dir() else "no such folder, and not found on the hub"
    return InputError(
        f"{model}: {what} ({one_line(error)}); give a run, or a Hugging Face model with safetensors weights"
    )
