"""Compares ways to keep an instruct model's chat ability through continual pre-training. A CPU is enough.

    python benchmarks/forgetting.py --papers data/alzheimer --output runs/forgetting

The instruct model is trained plainly and with replay, and its base is trained and carried over with
`export --onto`. The conversations are model-written: the instruct model's own answers, sampled at
temperature 1, so that no model can expect a lower loss on them. Replay, the choice of a scale and the table
each have their own papers, requests and topics. A run that is stopped goes on where it was.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cite_megatron as cm
from cite_megatron.dataset.store.reader import Dataset
from cite_megatron.progress import show_log

SCALES = (0.5, 0.75, 1.0)
KEPT_GAIN = 0.8
REPLAY_SHARE = 0.2
ANSWER_TOKENS = 96
PAIRS = {"choice": slice(0, 8), "table": slice(8, 16)}  # of the held-out ones
REQUESTS = {
    "replay": (
        "What do you know about {}? Be brief.",
        "Write a two-line poem about {}.",
        "Give me one tip about {}.",
        "Why do people like {}? Answer in a sentence.",
        "Write a slogan about {}.",
        "Hi! Can we chat about {}?",
    ),
    "choice": (
        "Sum up {} in a few words.",
        "Write a short text message about {}.",
        "Ask me a question about {}.",
        "Is it hard to learn about {}?",
    ),
    "table": (
        "Describe {} in one sentence.",
        "Suggest a title for a book about {}.",
        "Tell me one fun fact about {}.",
        "Write a short tweet about {}.",
        "Name three words that go with {}.",
    ),
}
TOPICS = {
    "replay": "gardening, jazz, trains, camping, coffee, football, painting, the moon, cats, saving money",
    "choice": "sailing, libraries, winter, pizza, photography",
    "table": "chess, volcanoes, bicycles, Paris, baking bread, dolphins, the piano, rainbows",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--papers", required=True, help="input files, or a corpus")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--instruct", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args()
    show_log()
    train(options)
    compare(options.output, options.instruct)


def train(options: argparse.Namespace) -> None:
    folder = options.output
    folder.mkdir(parents=True, exist_ok=True)
    for part in REQUESTS:
        if not (file := folder / f"{part}-chat.jsonl").exists():
            chats = [{"messages": messages} for messages, _ in answers(options.instruct, part, sample=True)]
            write_lines(file, chats)
    # The two models end a sample with different tokens, so each has its own dataset of the same pairs.
    for name in ("instruct", "base"):
        if not (folder / f"{name}-data/manifest.json").exists():
            sizes: Any = {"pairs": options.pairs, "row_tokens": 512, "papers": {"max_words": 130}}
            config = cm.BuildConfig(tokenizer=vars(options)[name], arms=("aware",), **sizes)
            cm.build_dataset([options.papers], folder / f"{name}-data", config, workers=1)
    dataset = Dataset.open(folder / "instruct-data")
    samples = [
        dataset.template.context(pair["first_text"], pair["second_text"])
        + dataset.template.label(pair["linked"], pair["first_cites"])
        for pair in apart(dataset.heldout_pairs().to_pylist())
    ]
    for part, places in PAIRS.items():
        write_lines(folder / f"{part}-papers.jsonl", [{"text": text} for text in samples[places]])

    settings: Any = {"batch_rows": 1, "lr": options.lr, "precision": "bf16", "heldout_rows": 0}
    settings |= {"label_trials": 0, "checkpoint_moments": "bf16", "log_to": ()}
    replay: Any = [{"data": str(folder / "replay-chat.jsonl"), "weight": REPLAY_SHARE}]
    for run, name, blend in (("plain", "instruct", ()), ("base", "base", ()), ("replay", "instruct", replay)):
        given = {"model": vars(options)[name], "data": str(folder / f"{name}-data")}
        cm.train_model(cm.TrainConfig(**given, output=str(folder / run), blend=blend, **settings))


def compare(folder: Path, instruct: str) -> None:
    def figures(part: str, run: str | None = None, scale: float | None = None) -> dict[str, Any]:
        name = f"{part}-{run or 'instruct'}{f'-{scale}' if scale else ''}"
        if not (file := folder / f"{name}.json").exists():
            onto: Any = {"onto": instruct, "scale": scale} if scale else {}
            model = cm.export_model(folder / run, folder / "model", **onto) if run else instruct
            texts = tuple(str(folder / f"{part}-{kind}.jsonl") for kind in ("papers", "chat"))
            losses = cm.evaluate_model(model, folder / "scores" / name, cm.EvalConfig(text=texts))["losses"]
            found = dict(zip(("papers", "chat"), losses.values(), strict=True))
            if part == "table":
                found["ended"] = [ended for _, ended in answers(model, part, sample=False)]
            file.write_text(json.dumps(found))
            shutil.rmtree(folder / "model", ignore_errors=True)
        return json.loads(file.read_text())

    def changes(part: str, found: dict[str, Any]) -> tuple[float, float]:
        """The share of plain training's gain that is kept, and the rise in the loss on conversations."""
        before, plain = figures(part), figures(part, "plain")
        gain, most = (before["papers"]["value"] - each["papers"]["value"] for each in (found, plain))
        return gain / most, found["chat"]["value"] / before["chat"]["value"] - 1

    def chosen_scale(run: str) -> float:
        """The least that keeps enough of the gain, or else the greatest."""
        enough = (
            scale for scale in SCALES[:-1] if changes("choice", figures("choice", run, scale))[0] >= KEPT_GAIN
        )
        return next(enough, SCALES[-1])

    scales = {run: chosen_scale(run) for run in ("plain", "base")}
    rows = {
        "The instruct model": figures("table"),
        "Plain training": figures("table", "plain"),
        f"Replay, {REPLAY_SHARE:.0%} of the rows": figures("table", "replay"),
        f"Plain training, scale {scales['plain']}": figures("table", "plain", scales["plain"]),
        f"The base trained, onto instruct, scale {scales['base']}": figures("table", "base", scales["base"]),
    }
    print("| Model | Held-out loss | Gain kept | Loss on conversations | Rise | Answers that end |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, found in rows.items():
        kept, rise = changes("table", found)
        cells = f"{found['papers']['value']:.3f} | {kept:.0%} | {found['chat']['value']:.3f} | {rise:+.1%}"
        print(f"| {name} | {cells} | {sum(found['ended'])} of {len(found['ended'])} |")
    for kind in ("papers", "chat"):
        print(f"{kind}: {found[kind]['count']} texts, {found[kind]['tokens']:,} scored tokens")


def answers(model: str | Path, part: str, sample: bool) -> list[tuple[list[dict[str, str]], bool]]:
    """Each conversation, and whether its answer ended by itself. Sampled ones that did not are left out."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    asked = [
        [{"role": "user", "content": request.format(topic)}]
        for request in REQUESTS[part]
        for topic in TOPICS[part].split(", ")
    ]
    inputs = tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    drawing = {"do_sample": True, "temperature": 1.0, "top_k": 0} if sample else {"do_sample": False}
    written = network.generate(**inputs, max_new_tokens=ANSWER_TOKENS, **drawing)
    found = []
    for messages, ids in zip(asked, written[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
        answer = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
        if (ended := tokenizer.eos_token_id in ids) or not sample:
            found.append(([*messages, answer], ended))
    return found


def apart(pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Linked and unlinked pairs in turn, no two of which share a paper."""
    chosen: list[dict[str, Any]] = []
    used: set[str] = set()
    kinds = ([pair for pair in pairs if pair["linked"] == linked] for linked in (True, False))
    for two in zip(*kinds, strict=False):
        papers = [pair[place] for pair in two for place in ("first", "second")]
        if len(set(papers) - used) == len(papers):
            chosen += two
            used.update(papers)
    return chosen


def write_lines(file: Path, records: list[dict[str, Any]]) -> None:
    file.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


if __name__ == "__main__":
    main()
