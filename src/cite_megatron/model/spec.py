"""Describes a model to megatron-core. The backends differ in this layer spec."""

from typing import Any

import torch.nn.functional as F
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from cite_megatron.model.attention import PackedSelfAttention, TorchAttention
from cite_megatron.model.execution import Execution
from cite_megatron.model.layers import GatedMLP, GeneralLayer, RMSNorm
from cite_megatron.model.linear import ColumnLinear, RowLinear
from cite_megatron.pretrained.architecture import Architecture

# megatron deprecates its own default for this setting, and has renamed it.
_GRAPH_SCOPE = (
    "cuda_graph_modules" if hasattr(TransformerConfig, "cuda_graph_modules") else "cuda_graph_scope"
)


def runtime_config(execution: Execution, **layers: Any) -> Any:
    """Without `layers` it serves the schedule and the optimizer, for a model that megatron does not build."""
    config = TransformerConfig(
        perform_initialization=False,
        params_dtype=execution.dtype,
        pipeline_dtype=execution.dtype,
        bf16=execution.precision != "fp32",
        tensor_model_parallel_size=execution.tensor_parallel,
        pipeline_model_parallel_size=execution.pipeline_parallel,
        sequence_parallel=execution.sequence_parallel,
        batch_p2p_sync=False,
        **{_GRAPH_SCOPE: []},
        calculate_per_token_loss=True,  # so that megatron adds gradients up and leaves the mean to us
        **layers or {"num_layers": 1, "hidden_size": 1, "num_attention_heads": 1},
    )
    config.execution = execution  # the config is all that megatron passes to the modules of a spec
    return config


def transformer_config(architecture: Architecture, execution: Execution, batch_tokens: int) -> Any:
    options: dict[str, Any] = {}
    if execution.recompute_layers:
        options |= {
            "recompute_granularity": "full",
            "recompute_method": "block",
            "recompute_num_layers": execution.recompute_layers,
        }
    if execution.backend == "transformer_engine" and execution.precision == "fp8":
        # MXFP8 has a scale for every 32 values, so gradients need no wider format; the same holds for blocks.
        fp8_format = "hybrid" if execution.fp8_recipe == "tensorwise" else "e4m3"
        options |= {"fp8": fp8_format, "fp8_recipe": execution.fp8_recipe}
    if architecture.window_tokens and architecture.window_tokens < batch_tokens:
        options["window_size"] = (architecture.window_tokens - 1, 0)
    config = runtime_config(
        execution,
        num_layers=architecture.layers,
        hidden_size=architecture.hidden_size,
        ffn_hidden_size=architecture.mlp_size,
        num_attention_heads=architecture.heads,
        num_query_groups=architecture.kv_heads,
        kv_channels=architecture.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=architecture.norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=architecture.family.qkv_bias,
        qk_layernorm=architecture.family.qk_norm == "each head",
        softmax_scale=architecture.scales.attention,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        **options,
    )
    config.architecture = architecture
    return config


def block_spec(config: Any, groups: Any) -> TransformerBlockSubmodules:
    norm: Any
    layer_class = TransformerLayer if config.architecture.has_llama_layers else GeneralLayer
    final_norm = RMSNorm
    if config.execution.fused:
        from cite_megatron.model.tuned.layer import FusedLayer, FusedNorm

        layer_class, final_norm = FusedLayer, FusedNorm
    if config.execution.backend == "transformer_engine":
        from megatron.core.extensions import transformer_engine as te

        norm, core = IdentityOp, te.TEDotProductAttention
        column, row = te.TELayerNormColumnParallelLinear, te.TERowParallelLinear
    else:
        norm, core, column, row = RMSNorm, TorchAttention, ColumnLinear, RowLinear
        norm = IdentityOp if config.architecture.family.norms == "after" else norm

    class Mlp(GatedMLP):
        """A class, since that is the one kind of builder that every release of megatron calls."""

        def __init__(self, config: Any, **_: Any) -> None:
            super().__init__(config, MLPSubmodules(linear_fc1=column, linear_fc2=row), groups.tp)

    head_norm = RMSNorm if config.qk_layernorm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=column, core_attention=core, linear_proj=row, q_layernorm=head_norm, k_layernorm=head_norm
    )
    layer = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=ModuleSpec(
            PackedSelfAttention, {"attn_mask_type": AttnMaskType.padding_causal}, attention
        ),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=norm,
        mlp=Mlp,
        mlp_bda=get_bias_dropout_add,
    )
    layers = [ModuleSpec(layer_class, submodules=layer)] * (config.num_layers // groups.pp.size())
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=final_norm)


def tune_engine_layers(layers: Any, recast_layers: int) -> None:
    """Has Transformer Engine add weight gradients in its GEMMs. megatron's switch for that demands apex."""
    for number, layer in enumerate(layers):
        attention, mlp = layer.self_attention, layer.mlp
        for linear in (attention.linear_qkv, attention.linear_proj, mlp.linear_fc1, mlp.linear_fc2):
            # Each is read first, so a release that renames one fails its trial instead of running slowly.
            linear.fuse_wgrad_accumulation |= True
            linear.disable_parameter_transpose_cache |= number < recast_layers
