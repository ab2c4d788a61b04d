"""The loops that cite_megatron is compared with, each set up as a careful user would."""

import importlib.util
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoModelForCausalLM

from cite_megatron.model.batch import NO_TARGET, MicroBatch, Row, pack
from cite_megatron.train.megatron import megatron_on_cpu, tensors_pass_for_cuda
from training.workload import Contender, Workload

# Causal. Query heads share key/value heads unasked in torch 2.11, and only on request in later releases.
_VARLEN_OPTIONS: dict[str, Any] = {"window_size": (-1, 0)}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _VARLEN_OPTIONS["enable_gqa"] = True


@contextmanager
def transformers_loop(
    work: Workload, dtype: torch.dtype, micro_rows: int, compiled: bool
) -> Iterator[Contender]:
    """Weights, gradients and Adam's moments are all in `dtype`, which in BF16 is less work than ours."""
    device, on_gpu = work.hardware.device, work.hardware.is_gpu
    AttentionInterface.register("packed", _flash_attention if on_gpu else _attention_per_sample)
    with device:
        model = AutoModelForCausalLM.from_config(
            work.architecture.config, dtype=dtype, attn_implementation="packed"
        )
    if compiled:
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    shared = torch.nn.parallel.DistributedDataParallel(model) if work.processes.count > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=work.settings.peak_lr, fused=True)

    def prepare(rows: Sequence[Row]) -> list[MicroBatch]:
        own = rows[work.processes.rank :: work.processes.count]
        return _micro_batches(work, own, micro_rows, padded=on_gpu or compiled)

    def step(batches: list[MicroBatch]) -> float:
        total = torch.zeros((), device=device)
        for number, on_host in enumerate(batches, 1):
            batch = on_host.to(device)
            with nullcontext() if shared is model or number == len(batches) else shared.no_sync():
                loss = shared(
                    input_ids=batch.tokens[None],
                    position_ids=batch.positions[None],
                    labels=batch.tokens[None],
                    shift_labels=_labels(batch, ignored=-100),
                    use_cache=False,
                    cu_seq_lens_q=batch.bounds,
                    max_length_q=work.row_tokens,
                ).loss / len(batches)
                loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    attention = "variable-length flash attention" if on_gpu else "SDPA per sample"
    setup = (
        f"{str(dtype).removeprefix('torch.')} throughout, {attention}, fused AdamW, micro_rows={micro_rows}"
    )
    yield Contender(setup, prepare, step)


def _flash_attention(_module: Any, *qkv_and_mask: torch.Tensor, **options: Any) -> tuple[Any, None]:
    query, key, value = (part[0].transpose(0, 1) for part in qkv_and_mask[:3])
    bounds, longest = options["cu_seq_lens_q"], options["max_length_q"]
    attended: Any = varlen_attn(query, key, value, bounds, bounds, longest, longest, **_VARLEN_OPTIONS)
    return attended[None], None


@torch.compiler.disable
def _attention_per_sample(_module: Any, *qkv_and_mask: torch.Tensor, **options: Any) -> tuple[Any, None]:
    lengths = options["cu_seq_lens_q"].diff().tolist()
    samples = zip(*(part.split(lengths, dim=2) for part in qkv_and_mask[:3]), strict=True)
    attended = [
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in samples
    ]
    return torch.cat(attended, dim=2).transpose(1, 2), None


@contextmanager
def stock_megatron(work: Workload, dtype: torch.dtype) -> Iterator[Contender]:
    """Its own specs, loss and optimizer step. Without Transformer Engine it cannot keep samples apart."""
    shape, settings, engine = work.architecture, work.settings, work.hardware.has_transformer_engine
    device, bf16 = work.hardware.device, dtype == torch.bfloat16
    with ExitStack() as alive:
        if not work.hardware.is_gpu:
            alive.enter_context(megatron_on_cpu())
            alive.enter_context(tensors_pass_for_cuda())
        parallel_state.initialize_model_parallel(settings.tensor_parallel, settings.pipeline_parallel)
        alive.callback(parallel_state.destroy_model_parallel)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        config = TransformerConfig(
            num_layers=shape.layers,
            hidden_size=shape.hidden_size,
            ffn_hidden_size=shape.mlp_size,
            num_attention_heads=shape.heads,
            num_query_groups=shape.kv_heads,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            bf16=bf16,
            tensor_model_parallel_size=settings.tensor_parallel,
            pipeline_model_parallel_size=settings.pipeline_parallel,
            use_cpu_initialization=not work.hardware.is_gpu,
            calculate_per_token_loss=True,
            finalize_model_grads_func=finalize_model_grads,
            bias_activation_fusion=work.hardware.has_triton,
            cross_entropy_loss_fusion=work.hardware.has_triton,
            apply_rope_fusion=engine,
            gradient_accumulation_fusion=bool(importlib.util.find_spec("fused_weight_gradient_mlp_cuda")),
            # Unfused attention would keep every layer's scores, which no GPU has room for.
            recompute_granularity="selective" if work.hardware.is_gpu and not engine else None,
        )
        model = GPTModel(
            config,
            gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
            if engine
            else gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm"),
            shape.vocabulary,
            work.row_tokens,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=shape.tied,
            position_embedding_type="rope",
        ).to(device)
        if not work.hardware.is_gpu:  # megatron 0.21 keys its cache of these angles on a CUDA device
            angles = model.rotary_pos_emb.get_emb(work.row_tokens)
            model.rotary_pos_emb.forward = lambda *_, **__: angles
        replica, replicas = (
            parallel_state.get_data_parallel_rank(),
            parallel_state.get_data_parallel_world_size(),
        )
        reduction = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, overlap_grad_reduce=replicas > 1, use_distributed_optimizer=replicas > 1
        )
        wrapped = DistributedDataParallel(config, reduction, Float16Module(config, model) if bf16 else model)
        alive.callback(wrapped.grad_accs.clear)
        config.no_sync_func = wrapped.no_sync
        optimizer = get_megatron_optimizer(
            OptimizerConfig(
                lr=settings.peak_lr, bf16=bf16, params_dtype=dtype, use_distributed_optimizer=replicas > 1
            ),
            [wrapped],
        )

        def forward(batches: Iterator[MicroBatch], model: Any) -> tuple[torch.Tensor, Any]:
            batch = next(batches).to(device)
            labels, bounds, longest = _labels(batch, ignored=NO_TARGET), batch.bounds, work.row_tokens
            packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=longest, max_seqlen_kv=longest)

            def summed(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
                total, count = (losses * (labels >= 0)).sum(), (labels >= 0).sum().int()
                return total, count, total.detach() / count

            options = {"labels": labels.clamp(min=0), "packed_seq_params": packed if engine else None}
            return model(batch.tokens[None], None, None, **options), summed

        def step(batches: list[MicroBatch]) -> float:
            wrapped.zero_grad_buffer()
            optimizer.zero_grad()
            losses = get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(batches),
                model=[wrapped],
                num_microbatches=len(batches),
                seq_length=work.row_tokens,
                micro_batch_size=1,
            )
            optimizer.step()
            return float(sum(losses)) / len(batches)

        setup = "Transformer Engine spec, packed" if engine else "local spec, whole-row attention"
        yield Contender(
            setup, lambda rows: _micro_batches(work, rows[replica::replicas], 1, padded=True), step
        )


def _micro_batches(work: Workload, rows: Sequence[Row], size: int, padded: bool) -> list[MicroBatch]:
    tokens = size * work.row_tokens if padded else 1
    batches = [pack(rows[start : start + size], tokens) for start in range(0, len(rows), size)]
    return [batch.pinned() for batch in batches] if work.hardware.is_gpu else batches


def _labels(batch: MicroBatch, ignored: int) -> torch.Tensor:
    """[1, tokens]: the token that follows each one in its sample."""
    return torch.full_like(batch.tokens, ignored).scatter_(0, batch.predictors, batch.targets)[None]
