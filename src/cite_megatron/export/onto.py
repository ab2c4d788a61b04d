"""Carries what a run changed over to another model of its shape: MODEL + scale x (trained - base)."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from cite_megatron.errors import InputError, one_line
from cite_megatron.export.card import public_name
from cite_megatron.export.weights import RunWeights, StoredType
from cite_megatron.pretrained.files import Pretrained, StoredTensor, read_tensor
from cite_megatron.pretrained.mapping import EMBEDDING, HEAD
from cite_megatron.pretrained.network import in_transformers
from cite_megatron.reading import Reading
from cite_megatron.run.base import keep_base, open_tokenizer, sample_of
from cite_megatron.run.record import START, Run

# Keys of a config in which a model and its instruct sibling may differ, and the weights still mean the same.
_HARMLESS = re.compile(
    r".*(token_id|_version|dtype|dropout|pdrop|js_config|loss_coef)|_name_or_path|architectures|auto_map"
    r"|use_cache|cache_implementation|output_.*|initializer_range|pretraining_tp|quantization_config"
    r"|max_position_embeddings|max_window_layers"  # whose effects show in the RoPE's and the layers' keys
)
_KINDRED = 0.2  # the cosine of two models' matrices: about 1 after fine-tuning, and 0 if trained apart


@contextmanager
def carried(trained: RunWeights, model: Pretrained, name: str, scale: float) -> Iterator[RunWeights]:
    """The weights of a stand-in run that began from `model`, which the user called `name`.

    So their export has that model's files and type, and is checked like any other. The stand-in has no
    metrics, since the run's are not those of this model.
    """
    _refuse_other_settings(trained.base, model)
    tensors, start = model.tensors(), trained.run.start
    _refuse_other_tensors(trained, model, tensors)
    with tempfile.TemporaryDirectory(prefix="cite-megatron-") as temporary:
        folder = Path(temporary)
        reading = Reading.of_model(model.pinned).joined(Reading.read(trained.run.path / START, start))
        onto = {"fingerprint": model.fingerprint(), "scale": scale, "trained_from": public_name(start)}
        changes = {
            **keep_base(folder, model, tensors, needed=False),
            "base_model": name,
            "base_revision": model.revision,
            "base_on_hub": model.revision is not None,
            "tensors": {
                key: {"shape": each.shape, "dtype": each.dtype, "name": each.name}
                for key, each in sorted(tensors.items())
            },
            "reading": reading.write(folder / START),
            "onto": onto,
        }
        yield _Carried(Run(folder, start | changes, None), trained, tensors, scale)


class _Carried(RunWeights):
    def __init__(self, run: Run, trained: RunWeights, tensors: dict[str, StoredTensor], scale: float) -> None:
        self.run, self.checkpoint, self.lora = run, trained.checkpoint, None
        self._trained, self._tensors, self._scale = trained, tensors, scale

    def read(self, names: Iterable[str], dtype: StoredType) -> dict[str, torch.Tensor]:
        return self.finite({name: self._sum(name).to(self.type_of(name, dtype)) for name in names})

    def _sum(self, name: str) -> torch.Tensor:
        own = read_tensor(self._tensors, name)
        if not own.is_floating_point():
            return own
        name = EMBEDDING if name == HEAD and name not in self._trained.base_tensors else name
        change = self._trained.read([name], "float32")[name] - read_tensor(self._trained.base_tensors, name)
        return change.mul_(self._scale).add_(own)


def _refuse_other_settings(base: Pretrained, model: Pretrained) -> None:
    ours, theirs = _settings(base), _settings(model)
    for key in ours:
        if key in theirs and ours[key] != theirs[key]:
            raise _unlike(model, f"its {key} is {one_line(theirs[key], 80)}, not {one_line(ours[key], 80)}")
    # An instruct model may give names to tokens that its base keeps in reserve, and no others may differ.
    one, other = open_tokenizer(base.folder), open_tokenizer(model.folder)
    words, others = one.get_vocab(), other.get_vocab()
    added = {*one.get_added_vocab(), *other.get_added_vocab()}
    for word, _ in sorted(words.items() ^ others.items()):
        if word not in added or (word in words and word in others):
            raise _unlike(model, f"its vocabulary differs, as in the token {word!r:.40}")


def _settings(model: Pretrained) -> dict[str, Any]:
    """Its config with transformers' defaults filled in, and so in one spelling."""
    from transformers import AutoConfig

    with in_transformers(f"{model.name}: transformers cannot read its config"):
        config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
        values = {"model_type": config.model_type, **config.to_dict()}
    for part in config.sub_configs:
        values |= {f"{part}.{key}": value for key, value in (values.pop(part, None) or {}).items()}
    return {key: value for key, value in values.items() if not _HARMLESS.fullmatch(key.rpartition(".")[2])}


def _refuse_other_tensors(trained: RunWeights, model: Pretrained, theirs: dict[str, StoredTensor]) -> None:
    ours, tied = trained.base_tensors, trained.run.start["tied"]
    for name in sorted({*ours, *theirs} - ({HEAD} if tied and EMBEDDING in ours else set())):
        if name not in ours or name not in theirs or ours[name].shape != theirs[name].shape:
            raise _unlike(model, f"only one of them has {name} in its shape")
    both = tied and {HEAD, EMBEDDING} <= theirs.keys()
    if both and not read_tensor(theirs, HEAD).equal(read_tensor(theirs, EMBEDDING)):
        raise _unlike(model, "its head is not tied to its embedding")
    matrices = [name for name in ours if name in theirs and len(ours[name].shape) > 1]
    one, other = ([sample_of(read_tensor(each, name)) for name in matrices] for each in (ours, theirs))
    if torch.cosine_similarity(torch.cat(one), torch.cat(other), dim=0) < _KINDRED:
        raise _unlike(model, "its weights were trained apart, so the run's change would be noise to it")


def _unlike(model: Pretrained, difference: str) -> InputError:
    return InputError(
        f"{model.name}: is unlike the run's base model, since {difference}; "
        "give --onto that model, or one that was fine-tuned from it"
    )
