"""A decoder of megatron-core's parts, fed with packed micro-batches and ending in the chunked loss."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_block import TransformerBlock

from cite_megatron.model.attend import longest_of
from cite_megatron.model.batch import MicroBatch
from cite_megatron.model.execution import Execution
from cite_megatron.model.layers import Rope
from cite_megatron.model.linear import ColumnLinear, RowLinear
from cite_megatron.model.lora import Adapter, add_adapters
from cite_megatron.model.loss import HeadLoss
from cite_megatron.model.spec import block_spec, transformer_config, tune_engine_layers
from cite_megatron.pretrained.architecture import Architecture
from cite_megatron.pretrained.mapping import Block, padded_vocabulary, parameter_blocks


class PackedGPT(LanguageModule):
    """This rank's part of the model. Its weights are zero until they are loaded."""

    model_type = ModelType.encoder_or_decoder

    def __init__(
        self, architecture: Architecture, execution: Execution, groups: Any, batch_tokens: int
    ) -> None:
        config = transformer_config(architecture, execution, batch_tokens)
        super().__init__(config, groups)
        self.pre_process, self.post_process = groups.pp.rank() == 0, groups.pp.rank() == groups.pp.size() - 1
        self.share_embeddings_and_output_weights = architecture.tied
        vocabulary = padded_vocabulary(architecture, execution.tensor_parallel)
        if self.pre_process:
            self.embedding = LanguageModelEmbedding(
                config, vocabulary, batch_tokens, "none", tp_group=groups.tp
            )
        ends = {"pre_process": self.pre_process, "post_process": self.post_process}
        self.decoder = TransformerBlock(config, block_spec(config, groups), **ends, pg_collection=groups)
        if self.post_process:
            self.output_layer = tensor_parallel.ColumnParallelLinear(
                config.hidden_size,
                vocabulary,
                config=config,
                init_method=config.init_method,
                bias=False,
                skip_weight_param_allocation=self.pre_process and architecture.tied,
                tp_group=groups.tp,
            )
        if self.pre_process or self.post_process:
            self.setup_embeddings_and_output_layer()
        self.architecture = architecture
        self.rope = Rope(architecture, execution.device)
        chunk = execution.loss_chunk_tokens(batch_tokens)
        self.head_loss = HeadLoss(execution, self.pg_collection.tp, architecture.vocabulary, chunk)
        for parameter in self.parameters():
            parameter.detach().zero_()
        if execution.adapters:
            add_adapters(self)
        if execution.fused and self.pre_process:
            # megatron would add what autograd hands it for a tied embedding, and that holds no gradient here.
            self.embedding.word_embeddings.weight.zero_out_wgrad = False
        if execution.backend == "transformer_engine":
            tune_engine_layers(self.decoder.layers, execution.recast_layers)
        for module in self.decoder.layers[: execution.recast_layers].modules():
            if isinstance(module, ColumnLinear | RowLinear):
                module.gemms.keeps_fp8_weight = False

    def set_input_tensor(self, received: list[torch.Tensor | None]) -> None:
        """megatron's schedule hands over what the stage before has sent."""
        self.decoder.set_input_tensor(*received)

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        """On the last stage: the summed loss in training, and each target's loss in evaluation."""
        hidden = self.hidden_states(batch)
        if not self.post_process:
            return hidden
        predictors = hidden.squeeze(1).index_select(0, batch.predictors)
        if not self.training:
            return self.head_loss.losses(predictors, self.head_weight, batch.targets, batch.weights)
        tied_here = self.share_embeddings_and_output_weights and self.pre_process
        return self.head_loss.total(predictors, self.head_weight, batch.targets, batch.weights, tied_here)

    def hidden_states(self, batch: MicroBatch) -> torch.Tensor:
        """[tokens, 1, hidden]: what the next stage or the head takes in."""
        longest = longest_of(batch.lengths, batch)
        samples = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=batch.bounds,
            cu_seqlens_kv=batch.bounds,
            max_seqlen_q=longest,
            max_seqlen_kv=longest,
        )
        samples.batch = batch  # for our own attention, which would else ask the device for lengths
        hidden = self.decoder(
            hidden_states=self._embed(batch.tokens) if self.pre_process else None,
            attention_mask=None,
            rotary_pos_emb=self.rope(batch.positions, batch.sample_lengths),
            packed_seq_params=samples,
        )
        if not self.post_process:
            return hidden
        if self.architecture.scales.logits != 1:
            hidden = hidden * self.architecture.scales.logits
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self.pg_collection.tp)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=self.pg_collection.tp)

    @property
    def head_weight(self) -> torch.Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    def parameters_in_order_of_use(self) -> Iterator[tuple[torch.nn.Module, list[torch.Tensor]]]:
        """Modules that a forward pass calls, each with the parameters that are read from then on."""
        for module in (*([self.embedding] if self.pre_process else []), *self.decoder.layers):
            yield module, list(module.parameters())
        if self.post_process:
            yield self.decoder.final_layernorm, [self.decoder.final_layernorm.weight, self.head_weight]

    def forget_fp8_weights(self) -> None:
        """Must follow every change of the weights."""
        for owner in (self.head_loss, *self.modules()):
            if hasattr(owner, "gemms"):
                owner.gemms.forget_weight()

    def blocks(self) -> Iterator[tuple[torch.nn.Parameter, list[Block]]]:
        """Each parameter, with its place in the Hugging Face tensors."""
        group, first_layer = self.pg_collection.tp, self.decoder.layers[0].layer_number - 1
        for module in self.modules():
            if isinstance(module, Adapter):
                yield from module.blocks()
        for local_name, parameter in self.named_parameters():
            if ".adapter." in local_name:
                continue
            name = re.sub(r"(?<=layers\.)\d+", lambda number: str(first_layer + int(number[0])), local_name)
            shape = tuple(parameter.shape)
            yield parameter, parameter_blocks(self.architecture, name, shape, group.rank(), group.size())

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.config.execution.fused:
            from cite_megatron.model.tuned.layer import embed

            hidden = embed(self.embedding, tokens)
        else:
            hidden = self.embedding(tokens[None], None)
        if self.architecture.scales.embedding != 1:  # transformers rounds this scale to the weights' type
            hidden = hidden * torch.tensor(self.architecture.scales.embedding, dtype=hidden.dtype).item()
        # Behind a frozen embedding, a recomputed layer would else get no backward pass.
        return hidden.requires_grad_() if self.training else hidden


def gather_gradient(parameter: Any, total: torch.Tensor) -> None:
    """Adds each gradient of a parameter to `total`, in a model that lacks megatron's wrapper for that."""

    def add(parameter: Any) -> None:
        if not parameter.grad_added_to_main_grad:
            parameter.main_grad += parameter.grad
        parameter.grad = None

    parameter.main_grad, parameter.grad_added_to_main_grad = total, False
    parameter.register_post_accumulate_grad_hook(add)


_SAMPLED_FROM_PARAMETERS = 10**7
_SAMPLING_STRIDE = 101  # a prime, so that the sample meets every column


class PlainTwin(PackedGPT):
    """Make it before the model, so that the weights are never in memory twice.

    It recomputes every layer, since plain layers keep more than the plan has room for.
    """

    def __init__(
        self, architecture: Architecture, execution: Execution, groups: Any, batch_tokens: int
    ) -> None:
        layers = architecture.layers // execution.pipeline_parallel
        super().__init__(
            architecture, replace(execution.plain(), recompute_layers=layers), groups, batch_tokens
        )
        self._by_place = [(blocks, parameter) for parameter, blocks in self.blocks()]
        for parameter in self.parameters():
            parameter.data = parameter.new_empty(0)

    def share_with(self, model: PackedGPT) -> None:
        """Call it once megatron has wrapped `model`, which moves its weights and gives it gradients."""
        originals: dict[Any, Any] = {tuple(blocks): parameter for parameter, blocks in model.blocks()}
        for blocks, parameter in self._by_place:
            original = originals[tuple(blocks)]
            parameter.data = original.data
            if parameter.requires_grad:
                gather_gradient(parameter, original.main_grad)


def sampled_gradient(model: PackedGPT) -> torch.Tensor:
    """An even sample of this rank's gradient. There is no room for a copy of a large model's whole."""
    parameters: list[Any] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_large = sum(parameter.numel() for parameter in parameters) > _SAMPLED_FROM_PARAMETERS
    return torch.cat([each.main_grad.view(-1)[:: _SAMPLING_STRIDE if is_large else 1] for each in parameters])
