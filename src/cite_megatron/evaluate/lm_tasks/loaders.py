"""The functions that the task files name. lm-eval gives the loaders its `--metadata` and `--model_args`."""

from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from cite_megatron.evaluate.origin import read_papers
from cite_megatron.evaluate.probes import HeldoutPapers, labelled_pairs, open_probes
from cite_megatron.evaluate.task_readers import Doc, read_split


def heldout_pairs(probes: str | None = None, **given: Any) -> DatasetDict:
    return _test_split(labelled_pairs(probes, _read(probes, given)))


def two_hop(probes: str | None = None, limit: int | None = None, **given: Any) -> DatasetDict:
    return _test_split(HeldoutPapers(probes, _read(probes, given)).two_hop(limit))


def two_hop_contexts(doc: Doc) -> list[str]:
    claim = "This paper has a citation link with each of the next two papers."
    return [f"Abstract: {choice}\n\n{claim}\n\nAbstract:" for choice in doc["choices"]]


def two_hop_ends(doc: Doc) -> str:
    return "\n\nAbstract: ".join(doc["ends"])


def medhop(task_data: str | None = None, **_: Any) -> DatasetDict:
    return _test_split(read_split("medhop", task_data, training=False))


def medhop_prompt(doc: Doc) -> str:
    abstracts = "".join(f"Abstract: {support}\n\n" for support in doc["supports"])
    drug = doc["query"].removeprefix("interacts_with").strip(" ?")
    candidates = ", ".join(doc["candidates"])
    return f"{abstracts}Question: Which drug interacts with {drug}?\nCandidates: {candidates}\nAnswer:"


def planted(questions: str, task_data: str | None = None, **_: Any) -> DatasetDict:
    return _test_split(read_split(questions, task_data, training=False))


def _read(probes: str | None, given: dict[str, Any]) -> list[str]:
    """`eval` has found these papers already. Under lm-eval, they are those that its model has read."""
    if "read" in given:
        return given["read"]
    others = given.get("unread_by", [])
    readers = [others] if isinstance(others, str) else list(others)
    if isinstance(model := given.get("pretrained"), str):
        pinned = "revision" in given and not Path(model).exists()
        readers.append(f"{model}@{given['revision']}" if pinned else model)
    if isinstance(adapter := given.get("peft"), str) and Path(adapter).exists():
        readers.append(adapter)
    return read_papers(open_probes(probes), readers)


def _test_split(docs: list[Doc]) -> DatasetDict:
    return DatasetDict(test=Dataset.from_list(docs))
