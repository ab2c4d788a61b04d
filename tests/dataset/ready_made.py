"""A dataset of ready-made ids with held-out rows and label trials, which the trainer's tests need."""

import pyarrow as pa

from cite_megatron.dataset.store.reader import HELDOUT_TRIALS
from cite_megatron.dataset.store.writer import DatasetWriter
from cite_megatron.dataset.tokens.tokenizer import load_tokenizer
from cite_megatron.folders.results import staged


def write_with_heldout(output, samples, heldout, trials, tokenizer, row_tokens):
    with staged(output, "dataset") as folder:
        writer = DatasetWriter(folder, load_tokenizer(tokenizer), row_tokens, seed=0)
        writer.write_lists("aware", samples)
        writer.write_lists("heldout/aware", heldout)
        rows = [trial._asdict() for trial in trials]
        writer.write_table("heldout/trials", pa.Table.from_pylist(rows, HELDOUT_TRIALS))
        writer.finish(str(tokenizer), ("aware",), {"source": {}, "excluded": None})
    return output
