"""megatron's optimizer and schedule, and this rank's share of their state.

The fp32 master weights are the model's one true copy. Loading and resuming both fill them and then `publish`,
so an fp32 or fp16 model loses no bit in a BF16 run, and a rank reads only the range that it owns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from cite_megatron.pretrained.mapping import Block
from cite_megatron.run.config import TrainSettings
from cite_megatron.train.megatron import Replicated, master_weights, optimizer_of

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class ParameterShard:
    """The flat range of one parameter that this rank updates."""

    parameter: Any
    master: Any
    start: int
    blocks: list[Block]
    original: bool  # False where another rank holds the same numbers, and answers for them

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """The same range of a tensor that is laid out like the parameter."""
        return whole.view(-1).narrow(0, self.start, self.master.numel())

    def views(self, tensor: torch.Tensor) -> Iterator[tuple[Block, torch.Tensor]]:
        """`tensor`, which is laid out like the master weights, cut into blocks."""
        flat = tensor.detach().view(-1)
        for block in self.blocks:
            yield block, flat[block.start - self.start : block.end - self.start].view(block.shape)


class Optimizer:
    def __init__(self, wrapped_model: Replicated, settings: TrainSettings, steps: int) -> None:
        self._wrapped, self._clip_norm = wrapped_model, settings.clip_norm
        model_config = wrapped_model.config
        config = OptimizerConfig(
            lr=settings.peak_lr,
            min_lr=settings.peak_lr * settings.min_lr_share,
            weight_decay=settings.weight_decay,
            adam_beta1=settings.adam_beta1,
            adam_beta2=settings.adam_beta2,
            adam_eps=settings.adam_eps,
            bf16=model_config.bf16,
            params_dtype=model_config.params_dtype,
            use_distributed_optimizer=self._wrapped.sharded,
        )
        self._blocks = dict(wrapped_model.module.blocks())
        self._schedule = _schedule(self._prepare(config), config, settings, steps)
        self.set_step(0)

    @property
    def lr(self) -> float:
        """Of the coming step."""
        return self._schedule.optimizer.param_groups[0]["lr"]

    def set_step(self, step: int) -> None:
        """Says how many steps lie behind the state."""
        self._schedule.step(step + 1 - self._schedule.num_steps)
        self._set_counters(step)

    def gradient(self, shard: ParameterShard) -> torch.Tensor:
        return shard.master.grad

    def state(self, shard: ParameterShard) -> dict[str, torch.Tensor]:
        return {"weights": shard.master, **{name: self._adam.state[shard.master][name] for name in MOMENTS}}

    @torch.no_grad()
    def publish(self) -> None:
        """Copies the master weights into the model, on every rank."""
        for shard in self.shards:
            shard.of(shard.parameter).copy_(shard.master.view(-1))
        if self._wrapped.sharded:
            self._wrapped.start_param_sync(force_sync=True)
        self._wrapped.module.forget_fp8_weights()

    def zero_grad(self) -> None:
        self._wrapped.zero_grad_buffer()
        self._megatron.zero_grad()

    @torch.no_grad()
    def step(self, targets: float) -> torch.Tensor:
        """Updates from gradients that are sums over `targets` tokens. Returns the norm of their mean.

        megatron's own clipping reads each tensor's norm back to the host. Here the mean and the clipping are
        one factor, which stays on the device.
        """
        self._collect_gradients()
        originals = [self.gradient(shard) for shard in self.shards if shard.original]
        squares = torch.nn.utils.get_total_norm(originals).square() if originals else self._zero()
        torch.distributed.all_reduce(squares)
        norm = squares.sqrt() / targets
        clipping = (self._clip_norm / (norm + 1e-6)).clamp(max=1) if self._clip_norm else self._zero() + 1
        torch._foreach_mul_([self.gradient(shard) for shard in self.shards], clipping / targets)
        self._update()
        self._schedule.step(1)
        self._wrapped.module.forget_fp8_weights()
        return norm

    def _zero(self) -> torch.Tensor:
        return torch.zeros((), device=self._wrapped.config.execution.device)

    def _prepare(self, config: Any) -> Any:
        """Makes the state and its shards. Returns what the schedule sets the rate of."""
        self._megatron = optimizer_of(self._wrapped, config)
        self._adam = self._megatron.optimizer
        for group in self._adam.param_groups:
            group["fused"] = True
        shares = ((each, master_weights(self._megatron, each)) for each in self._blocks if each.requires_grad)
        self.shards = [self._shard(parameter, *share) for parameter, share in shares if share]
        for shard in self.shards:
            self._adam.state[shard.master] = {name: torch.zeros_like(shard.master) for name in MOMENTS}
        return self._megatron

    def _set_counters(self, step: int) -> None:
        for group in self._adam.param_groups:
            for master in group["params"]:
                # torch adds 1 to each parameter's counter in place, so they must not share one.
                self._adam.state[master]["step"] = torch.tensor(float(step), device=master.device)

    def _collect_gradients(self) -> None:
        self._megatron.prepare_grads()

    def _update(self) -> None:
        self._megatron.step_with_ready_grads()

    def _shard(self, parameter: Any, master: torch.Tensor, start: int) -> ParameterShard:
        groups, blocks = self._wrapped.module.pg_collection, self._blocks[parameter]
        is_copy = (
            getattr(parameter, "shared", False)  # the last stage's copy of a tied embedding
            or (groups.tp.rank() > 0 and any(block.replicated for block in blocks))
            or (groups.dp.rank() > 0 and not self._wrapped.sharded)
        )
        owned = [part for block in blocks for part in block.within(start, start + master.numel())]
        return ParameterShard(parameter, master, start, owned, original=not is_copy)


def _schedule(optimizer: Any, config: Any, settings: TrainSettings, steps: int) -> Any:
    """Step k runs at megatron's position k of steps + 1, so that neither the first nor the last has lr 0."""
    warmup = min(steps, max(1, round(settings.warmup_share * steps)))
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=config.lr,
        min_lr=config.min_lr,
        lr_warmup_steps=warmup,
        lr_decay_steps=steps + 1,
        lr_decay_style={"cosine": "cosine", "wsd": "WSD"}[settings.schedule],
        wsd_decay_steps=min(steps - warmup, round(settings.wsd_decay_share * steps)) + 1,
        lr_wsd_decay_style="linear",
        start_wd=config.weight_decay,
        end_wd=config.weight_decay,
        wd_incr_steps=steps + 1,
        wd_incr_style="constant",
    )
