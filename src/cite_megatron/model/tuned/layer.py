"""The torch backend's tuned layers: a fixed sequence of GEMMs and Triton kernels, with its backward pass.

A layer is three autograd nodes: all before the attention kernel, that kernel, and all after it. The weights
stay in megatron's modules. Residuals are added inside GEMMs, every weight's gradient goes straight into the
fp32 buffer, and a kernel hands its result to the next GEMM in the form that it takes. torch.compile can do
none of the three, and would spend a minute on each new shape.
"""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_layer import TransformerLayer

from cite_megatron.model.gemm import already_added
from cite_megatron.model.layers import RMSNorm
from cite_megatron.model.linear import take_kept
from cite_megatron.model.tuned.heads import split_heads, split_heads_gradient
from cite_megatron.model.tuned.rows import rms_norm, rms_norm_gradient, swiglu, swiglu_gradient
from cite_megatron.model.tuned.vocabulary import add_rows


class FusedLayer(TransformerLayer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        attention = self.self_attention
        self.head_norms = attention.head_norms
        first = (self.input_layernorm.weight, *attention.linear_qkv.parameters(), *(self.head_norms or ()))
        self.weights_before = first
        self.weights_after = (
            attention.linear_proj.weight,
            self.pre_mlp_layernorm.weight,
            *self.mlp.parameters(),
        )

    def forward(
        self, hidden_states: torch.Tensor, *, rotary_pos_emb: torch.Tensor, packed_seq_params: Any, **_: Any
    ) -> tuple[torch.Tensor, None]:
        rotation = rotary_pos_emb[self.self_attention.rope_kind]
        spread = packed_seq_params.batch.key_places is None
        *heads, residual = _BeforeAttention.apply(self, hidden_states, rotation, spread, *self.weights_before)
        attended = self.self_attention.core_attention(*heads, None, packed_seq_params=packed_seq_params)
        return _AfterAttention.apply(self, attended, residual, *self.weights_after), None


class FusedNorm(RMSNorm):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return _Norm.apply(hidden, self.weight, self.eps)


def embed(embedding: Any, tokens: torch.Tensor) -> torch.Tensor:
    """megatron's embedding, whose own backward pass would fill and add a gradient for every id."""
    return _Embedding.apply(embedding, tokens, embedding.word_embeddings.weight)


class _BeforeAttention(torch.autograd.Function):
    """Also passes the residual stream on, so that the norm's backward kernel can add its gradient."""

    @staticmethod
    def forward(
        ctx: Any, layer: Any, hidden: torch.Tensor, rotation: torch.Tensor, spread: bool, *_weights: Any
    ) -> Any:
        attention, eps = layer.self_attention, layer.config.layernorm_epsilon
        qkv, inputs = attention.linear_qkv, _matrix(hidden)
        normalized, factors = rms_norm(inputs, layer.input_layernorm.weight, eps, qkv.input_cast)
        mixed, of_qkv = qkv.multiply(normalized)
        if qkv.bias is not None:
            mixed += qkv.bias
        groups = attention.as_groups(mixed)
        ctx.layer, ctx.kept = layer, (inputs, factors, of_qkv, groups if layer.head_norms else None, rotation)
        return *split_heads(groups, rotation, layer.head_norms, eps, spread), hidden

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        layer, (inputs, factors, of_qkv, groups, rotation) = ctx.layer, take_kept(ctx)
        attention, eps = layer.self_attention, layer.config.layernorm_epsilon
        qkv, count = attention.linear_qkv, attention.num_query_groups_per_partition
        heads = tuple(gradient.contiguous() for gradient in gradients[:3])
        mixed, operand = split_heads_gradient(
            heads, count, groups, rotation, layer.head_norms, eps, qkv.gemms.gradient_cast
        )
        if qkv.bias is not None:
            qkv.bias.main_grad += mixed.sum(0, dtype=torch.float32)
        normalized = qkv.differentiate(operand, of_qkv)
        hidden, _ = rms_norm_gradient(
            normalized, inputs, layer.input_layernorm.weight, factors, _matrix(gradients[3])
        )
        return None, hidden.unsqueeze(1), None, None, *map(already_added, layer.weights_before)


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, attended: torch.Tensor, residual: torch.Tensor, *_weights: Any) -> Any:
        projection, up, down = layer.self_attention.linear_proj, layer.mlp.linear_fc1, layer.mlp.linear_fc2
        norm = layer.pre_mlp_layernorm
        middle, of_projection = projection.multiply(_matrix(attended), _matrix(residual))
        normalized, factors = rms_norm(middle, norm.weight, norm.eps, up.input_cast)
        gate_and_up, of_up = up.multiply(normalized)
        output, of_down = down.multiply(swiglu(gate_and_up, down.gemms.input_cast), middle)
        ctx.layer, ctx.heads = layer, attended.shape
        ctx.kept = of_projection, middle, factors, of_up, gate_and_up, of_down
        return output.unsqueeze(1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        layer, (of_projection, middle, factors, of_up, gate_and_up, of_down) = ctx.layer, take_kept(ctx)
        projection, up, down = layer.self_attention.linear_proj, layer.mlp.linear_fc1, layer.mlp.linear_fc2
        output = _matrix(gradient)
        gated = down.differentiate(output, of_down)
        normalized = up.differentiate(swiglu_gradient(gated, gate_and_up, up.gemms.gradient_cast), of_up)
        residual, operand = rms_norm_gradient(
            normalized, middle, layer.pre_mlp_layernorm.weight, factors, output, projection.gradient_cast
        )
        attended = projection.differentiate(operand, of_projection).view(ctx.heads)
        return None, attended, residual.unsqueeze(1), *map(already_added, layer.weights_after)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        inputs = _matrix(hidden)
        normalized: Any
        normalized, factors = rms_norm(inputs, weight, eps, None)
        ctx.kept = inputs, weight, factors
        return normalized.unsqueeze(1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        inputs, weight, factors = take_kept(ctx)
        hidden, _ = rms_norm_gradient(_matrix(gradient), inputs, weight, factors, None)
        return hidden.unsqueeze(1), already_added(weight), None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embedding: Any, tokens: torch.Tensor, _weight: torch.Tensor) -> torch.Tensor:
        ctx.kept = embedding, tokens
        return embedding(tokens[None], None)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        embedding, tokens = take_kept(ctx)
        table = embedding.word_embeddings
        if embedding.config.sequence_parallel:
            gradient = tensor_parallel.gather_from_sequence_parallel_region(gradient, group=table.tp_group)
        add_rows(table.weight.main_grad, _matrix(gradient), tokens, table.vocab_start_index)
        return None, None, already_added(table.weight)


def _matrix(tensor: torch.Tensor) -> torch.Tensor:
    """A row for each token, laid out as the kernels need it."""
    return tensor.detach().flatten(1).contiguous()
