"""Two other routes to the same two arms. Both are given the pairs, and neither packs rows or holds any out.

python benchmarks/build_peers.py CORPUS TOKENIZER PAIRS.npy OUTPUT     runs the do-it-yourself route
"""

import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

BEFORE, BETWEEN = "The first paper: ", "\nThe second paper: "
ENDINGS = "\nThe two papers are not in a citation relationship.", "\nOne paper cites the other paper."
_CHUNK_PAIRS = 20_000
_tokenizer: Any = None


def do_it_yourself(corpus: Path, tokenizer: Path, pairs: np.ndarray, output: Path) -> None:
    """gigatoken on whole samples, on every core, with no Python loop over samples.

    `pairs` has rows of (first node, second node, linked), and `output` holds the special tokens' spellings.
    """
    import awkward as ak
    import gigatoken

    from cite_megatron.dataset.store.reader import Index

    encoder = gigatoken.Tokenizer(tokenizer / "tokenizer.json")
    begin, end, dtype = json.loads((output / "specials.json").read_bytes())
    nodes, places = np.unique(pairs[:, :2], return_inverse=True)
    texts, pairs = _read_texts(corpus, nodes), np.column_stack([places.reshape(-1, 2), pairs[:, 2]])
    endings = pa.array(ENDINGS, pa.large_string())

    def join(*parts: Any) -> pa.Array:
        columns = [
            pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, "")
        ]
        return pc.binary_join_element_wise(*columns)

    def aware(some: np.ndarray) -> pa.Array:
        first, second = texts.take(some[:, 0]), texts.take(some[:, 1])
        return join(begin + BEFORE, first, BETWEEN, second, endings.take(some[:, 2]), end)

    def unaware(some: np.ndarray) -> pa.Array:
        return join(begin, texts.take(some[:, :2].ravel()), end)

    for arm in (aware, unaware):
        lengths = []
        with (output / f"{arm.__name__}.bin").open("wb") as stream:
            for start in range(0, len(pairs), _CHUNK_PAIRS):
                ids = encoder.encode_batch(ak.from_arrow(arm(pairs[start : start + _CHUNK_PAIRS]))).layout
                stream.write(ids.content.data.view(np.int32).astype(dtype, copy=False).data)
                lengths.append(np.diff(ids.offsets.data))
            stream.flush()
            os.fsync(stream.fileno())
        all_lengths = np.concatenate(lengths)
        Index(np.dtype(dtype), all_lengths, np.arange(len(all_lengths) + 1)).write(
            output / f"{arm.__name__}.idx"
        )


def _read_texts(corpus: Path, ascending: np.ndarray) -> pa.Array:
    shards = json.loads((corpus / "manifest.json").read_bytes())["shards"]
    bounds = np.cumsum([0, *(shard["rows"] for shard in shards)])

    def read(number: int) -> pa.Array:
        low, high = np.searchsorted(ascending, bounds[number : number + 2])
        texts = pq.ParquetFile(corpus / shards[number]["file"]).read(["text"], use_threads=False)["text"]
        return texts.take(ascending[low:high] - bounds[number]).combine_chunks().cast(pa.large_string())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return pa.concat_arrays(list(pool.map(read, range(len(shards)))))


def megatron_tokens_per_second(
    tokenizer: str, pairs: list[tuple[str, str, int]], workers: int, output: Path
) -> float:
    """The steps of Megatron-LM's tools/preprocess_data.py, which its wheel lacks. Start-up is not counted.

    JSON Lines go through a pool of transformers tokenizers, 32 at a time, into IndexedDatasetBuilder.
    """
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder
    from transformers import AutoTokenizer

    global _tokenizer
    _tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    arms = {
        "aware": (BEFORE + first + BETWEEN + second + ENDINGS[linked] for first, second, linked in pairs),
        "unaware": (text for pair in pairs for text in pair[:2]),
    }
    tokens = 0
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        start = time.perf_counter()
        for arm, samples in arms.items():
            with (output / f"{arm}.jsonl").open("w") as lines:
                lines.writelines(json.dumps({"text": sample}) + "\n" for sample in samples)
            builder = IndexedDatasetBuilder(str(output / f"{arm}.bin"), DType.optimal_dtype(len(_tokenizer)))
            with (output / f"{arm}.jsonl").open() as lines:
                for ids in pool.imap(_encode_line, lines, 32):
                    builder.add_document(ids, [len(ids)])
                    tokens += len(ids)
            builder.finalize(str(output / f"{arm}.idx"))
        return tokens / (time.perf_counter() - start)


def _encode_line(line: str) -> list[int]:
    return [*_tokenizer(json.loads(line)["text"]).input_ids, _tokenizer.eos_token_id]


if __name__ == "__main__":
    do_it_yourself(Path(sys.argv[1]), Path(sys.argv[2]), np.load(sys.argv[3]), Path(sys.argv[4]))
