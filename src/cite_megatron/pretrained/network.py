"""A model that we have no tuned layers for. transformers builds it, loads its weights and saves them."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from cite_megatron.errors import InputError, UnsupportedError, one_line
from cite_megatron.progress import log

_RANDOMNESS = re.compile("drop|jitter")
_EXPANDABLE = ("mxfp4", "fp8")  # the quantizations that transformers can turn back into BF16


@dataclass(frozen=True)
class Network:
    config: Any = field(repr=False)
    source: str  # names it in errors
    reason: str = ""  # why the tuned layers cannot compute it

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True) if self.config.sub_configs else self.config

    @property
    def multimodal(self) -> bool:
        return auto_class(self.config).__name__ != "AutoModelForCausalLM"

    @property
    def vocabulary(self) -> int:
        return self.outline.get_input_embeddings().weight.shape[0]

    @property
    def hidden_size(self) -> int:
        return self.outline.get_input_embeddings().weight.shape[1]

    @property
    def tied(self) -> bool:
        head = self.outline.get_output_embeddings()
        return getattr(head, "weight", None) is self.outline.get_input_embeddings().weight

    @cached_property
    def layers(self) -> int:
        return len(self.layers_of(self.outline))

    @cached_property
    def outline(self) -> Any:
        """The module, with shapes and no values."""
        return self.build("meta")

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the parameters that are trained."""
        return {name: tuple(parameter.shape) for name, parameter in self.trained(self.outline).items()}

    @cached_property
    def linears(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each linear module of the layers."""
        sizes = ((name, module.weight.shape) for name, module in self.linears_of(self.outline).items())
        return {name: (s[1], s[0]) if self.is_transposed(name) else (s[0], s[1]) for name, s in sizes}

    @cached_property
    def used_matrices(self) -> list[tuple[int, int, int]]:
        """Each matrix of the layers: its two sides, and how many of its copies, or experts, a token meets."""
        config = self.text_config
        chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
        weights = self.layers_of(self.outline).named_parameters()
        stacks = [(name, each.shape) for name, each in weights if each.ndim == 2 or "experts" in name]
        return [(s[-2], s[-1], min(chosen, math.prod(s[:-2]))) for _, s in stacks if len(s) > 1]

    def build(self, device: Any, dtype: Any = None) -> Any:
        """With no dropout, and with weights that have yet to be loaded."""
        import torch
        from transformers.initialization import no_init_weights

        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)
        for part in _with_parts(config):
            vars(part).update(dict.fromkeys(randomness(vars(part)), 0.0))
        options = {"dtype": dtype or torch.float32, "trust_remote_code": False}
        # transformers' default attention leaves this cap out without a word.
        if getattr(self.text_config, "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"
        with in_transformers(f"{self.source}: transformers cannot build it"), torch.device(device):
            with no_init_weights():
                module = auto_class(config).from_config(config, **options)
            module.tie_weights()
        return module

    def load(self, folder: Path) -> Any:
        """On the CPU. transformers maps the files, and copies only the tensors that it rearranges."""
        config = copy.deepcopy(self.config)
        if quantization := getattr(config, "quantization_config", None):
            config.quantization_config = quantization | {"dequantize": True}
        options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        with in_transformers(f"{folder}: transformers cannot load it"):
            module, report = auto_class(config).from_pretrained(folder, config=config, **options)
        if missing := sorted(report["missing_keys"]):  # which it would fill with random numbers
            raise InputError(f"{folder}: {missing[0]} is missing from the weights; use the model as released")
        if spare := sorted(report["unexpected_keys"]):
            log.warning("%s: transformers does not use %s, so an export will lack it", folder, spare[0])
        return module

    def name_of(self, name: str) -> str:
        """A multimodal model's text part goes by the names that it would have alone."""
        return re.sub(r"^model\.language_model\.", "model.", name) if self.multimodal else name

    def stored(self, module: Any) -> dict[str, tuple[str, Any]]:
        """Each parameter and saved buffer, once, with transformers' own name for it."""
        saved = module.state_dict().keys()
        tensors = [*module.named_parameters(), *module.named_buffers()]
        return {self.name_of(name): (name, tensor) for name, tensor in tensors if name in saved}

    def trained(self, module: Any) -> dict[str, Any]:
        """Of a multimodal model, the text part alone."""
        parts = [module.get_decoder(), module.get_output_embeddings()] if self.multimodal else [module]
        wanted = {each for part in parts for each in part.parameters() if each.requires_grad}
        return {self.name_of(name): each for name, each in module.named_parameters() if each in wanted}

    def layers_of(self, module: Any) -> Any:
        """The list of modules that holds the most weights."""
        from torch.nn import ModuleList

        text = module.get_decoder() if self.multimodal else module
        lists = [each for each in text.modules() if isinstance(each, ModuleList)]
        return max(lists or [ModuleList([text])], key=lambda each: sum(p.numel() for p in each.parameters()))

    def linears_of(self, module: Any) -> dict[str, Any]:
        inside = set(self.layers_of(module).modules())
        named = ((self.name_of(name), each) for name, each in module.named_modules() if each in inside)
        return {name: each for name, each in named if type(each).__name__ in ("Linear", "Conv1D")}

    def is_transposed(self, linear: str) -> bool:
        """GPT-2 and its kin store a linear module's weight with its inputs first."""
        return linear in self._transposed

    @cached_property
    def _transposed(self) -> set[str]:
        return {name for name, each in self.linears_of(self.outline).items() if hasattr(each, "nf")}


def read_network(config: Any, source: str, reason: str) -> Network:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    network = Network(config, source, reason)
    if not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or network.multimodal) or (
        network.multimodal and config.is_encoder_decoder
    ):
        raise UnsupportedError(f"{source}: {config.model_type} is not a causal language model; give one")
    quantization = getattr(config, "quantization_config", None)
    if quantization and not (
        isinstance(quantization, dict) and quantization.get("quant_method") in _EXPANDABLE
    ):
        raise UnsupportedError(f"{source}: its quantization_config cannot be trained; give the whole weights")
    return network


def auto_class(config: Any) -> Any:
    """For a multimodal model, the class that has all of it. The causal one may drop its vision tower."""
    import transformers

    whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "text_config" in vars(
        config
    )
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def randomness(settings: dict[str, Any]) -> list[str]:
    """The keys of a config that switch dropout or noise on. Training leaves them out."""
    if settings.get("router_jitter_noise") and "input_jitter_noise" in settings:  # Phi-MoE infers with it
        settings = settings | {"router_jitter_noise": 0}
    return [
        key for key, value in settings.items() if _RANDOMNESS.search(key) and type(value) is float and value
    ]


def _with_parts(config: Any) -> list[Any]:
    parts = filter(None, (getattr(config, key, None) for key in config.sub_configs))
    return [config, *(each for part in parts for each in _with_parts(part))]


@contextmanager
def in_transformers(fault: str) -> Iterator[None]:
    """Keeps its advice and its bars out of our log, and turns its errors into one line."""
    from transformers import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # transformers, tokenizers and safetensors share no class
        raise InputError(f"{fault} ({one_line(error)})") from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
