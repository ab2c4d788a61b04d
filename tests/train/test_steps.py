"""Which rows and which learning rate each step gets, and what it reports."""

import collections
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cite_megatron.errors import CiteMegatronError
from cite_megatron.plan.rows import GeneralRows, RowStream
from cite_megatron.progress import log
from cite_megatron.run.config import Blend, TrainSettings
from cite_megatron.run.record import Run
from cite_megatron.train.loop import train_model
from tests.train.conftest import ROW_TOKENS, random_samples
from tests.train.oracles import curve, plain_loop, unpacked
from tests.train.work import planned


def all_rows(stream):
    return [row for step in range(1, stream.steps + 1) for row in stream.batch(step)]


def write_general_text(prefix, documents):
    """As Megatron's own preprocessing does."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    for document in documents:
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 3), st.lists(st.integers(1, 30), max_size=3))
def test_every_epoch_has_each_row_once_and_a_blend_its_share(count, batch_rows, epochs, percents):
    blend = tuple(Blend("", percent / 100) for percent in percents)
    general = [[f"general {number}"] * 5 for number in range(len(blend))]
    settings = TrainSettings(batch_rows=batch_rows, epochs=epochs, blend=blend)
    rows = all_rows(RowStream(range(count), general, settings))
    own = [row for row in rows if isinstance(row, int)]
    assert np.array_equal(np.sort(np.reshape(own, (epochs, count))), [range(count)] * epochs)
    for number, source in enumerate(blend):
        assert rows.count(f"general {number}") == approx(source.weight * len(rows), abs=2)


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(**settings):
        return all_rows(RowStream(range(50), [], TrainSettings(epochs=2, **settings)))

    assert order(batch_rows=3) == order(batch_rows=8) != order(seed=1)
    assert order()[:50] != order()[50:]


def test_an_epoch_holds_every_sample_whole(configure, tmp_path):
    rows = all_rows(planned(configure(tmp_path, steps=None)).stream)
    assert sorted(sample for row in rows for sample in unpacked(row)) == sorted(random_samples(40, seed=0))


def test_general_text_is_cut_into_rows_with_nothing_lost(tmp_path):
    documents = random_samples(20, seed=4, longest=300)
    source = GeneralRows(write_general_text(tmp_path / "text", documents), ROW_TOKENS, 389)
    rows = [source[number] for number in range(len(source))]
    tokens = [token for document in documents for token in document]
    assert np.concatenate([row.tokens for row in rows]).tolist() == tokens
    ends = {
        *np.cumsum([len(document) for document in documents]),
        *range(ROW_TOKENS, len(tokens), ROW_TOKENS),
    }
    assert np.concatenate([row.lengths for row in rows]).cumsum().tolist() == sorted(ends)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_unfit_general_text_is_refused(tmp_path):
    prefix = write_general_text(tmp_path / "text", [[1, 2, 389], [3, 4]])
    with pytest.raises(CiteMegatronError, match="holds the token 389, and the model has 389"):
        GeneralRows(prefix, ROW_TOKENS, 389)[0]
    index = Path(f"{prefix}.idx").read_bytes()
    for length in range(len(index) - 24):  # the document bounds that follow are not used
        Path(f"{prefix}.idx").write_bytes(index[:length])
        with pytest.raises(CiteMegatronError, match="damaged or not a pair"):
            GeneralRows(prefix, ROW_TOKENS, 390)
    Path(f"{prefix}.idx").write_bytes(index)
    Path(f"{prefix}.bin").write_bytes(b"")
    with pytest.raises(CiteMegatronError, match="damaged or not a pair"):
        GeneralRows(prefix, ROW_TOKENS, 390)


def test_a_blended_run_trains_as_a_transformers_loop_does(configure, tmp_path):
    prefix = write_general_text(tmp_path / "text", [[388] * 500])
    train_model(config := configure(tmp_path / "run", blend=(Blend(prefix, 0.2),)))
    kinds = collections.Counter(row.tokens[0] == 388 for row in all_rows(planned(config).stream))
    assert kinds == {True: 6, False: 24}
    assert curve(config) == approx(plain_loop(config)[1], abs=1e-4)


def test_wsd_warms_up_holds_and_decays(configure, tmp_path):
    settings = {"schedule": "wsd", "wsd_decay_share": 0.3, "min_lr_share": 0.2, "lr": 0.01, "batch_rows": 1}
    train_model(config := configure(tmp_path / "run", **settings))
    assert curve(config, "lr") == approx([0.005, *[0.01] * 6, 0.008, 0.006, 0.004])


def test_a_run_reports_its_backend_settings_and_figures(configure, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr("cite_megatron.hardware._PEAK_FLOPS", {"CPU": 1e12})
    with caplog.at_level(logging.INFO, log.name):
        train_model(config := configure(tmp_path / "run", steps=3, heldout_every=2))
    lines = [record.getMessage() for record in caplog.records if record.name == log.name]
    assert lines[0].startswith("backend: 1 x CPU, torch layers with attention per sample, FP32")

    run = Run.open(config.output)
    assert run.config == config
    assert [line["step"] for line in run.metrics() if "label_accuracy" in line] == [0, 2, 3]
    assert run.manifest["tokens"] == sum(len(row.tokens) for row in all_rows(planned(config).stream))
    board = EventAccumulator(f"{config.output}/tensorboard").Reload()
    for name in ("loss", "lr", "grad_norm", "tokens_per_second", "mfu", "memory_gib", "heldout_loss"):
        assert [event.value for event in board.Scalars(name)] == approx(curve(config, name))
        assert min(curve(config, name)) > 0


def test_weights_and_biases_gets_each_steps_loss(configure, tmp_path, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    train_model(config := configure(tmp_path / "run", steps=3, log_to=("wandb",)))
    wandb.teardown()
    [file] = Path(config.output).glob("wandb/offline-run-*/*.wandb")
    # After the file's header, each record has a checksum, a length and a kind. These fill no whole block.
    content, losses = file.read_bytes()[7:], []
    while content:
        end = 7 + int.from_bytes(content[4:6], "little")
        items, content = Record.FromString(content[7:end]).history.item, content[end:]
        losses += [float(item.value_json) for item in items if "loss" in (item.key, *item.nested_key)]
    assert losses == approx(curve(config)) and len(losses) == 3
    assert not Path(config.output, "tensorboard").exists()
