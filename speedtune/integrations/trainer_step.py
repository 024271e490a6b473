"""The step that a transformers Trainer will run, set up before `train()` has done so."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from speedtune.common.nested import leaves
from speedtune.common.patching import attributes_restored
from speedtune.errors import UsageError

_STEP_IN_BACKWARD = ("lomo", "layerwise")  # Making one of these optimizers hooks into the model.


def refuse_sharded(trainer: Any) -> None:
    kinds = {
        "DeepSpeed": ("is_deepspeed_enabled",),
        "FSDP": ("is_fsdp_enabled", "is_fsdp_xla_enabled"),
    }
    for kind, flags in kinds.items():
        if any(getattr(trainer, flag, False) for flag in flags):
            raise UsageError(
                f"tune_trainer can't run a step under {kind}, which shards the model only once "
                "train() has begun. Leave the call out, and start the script with `speedtune run`."
            )


def _checkpoint_activations(model: Any, args: Any, stack: ExitStack) -> None:
    """Turns it on as `train()` does, until `stack` closes. transformers has renamed it."""
    names = ("activation_checkpointing", "gradient_checkpointing")
    asked = next((name for name in names if getattr(args, name, False)), None)
    if not asked:
        return
    for module in model.modules():
        stack.enter_context(attributes_restored(module))
        # It adds a hook to the embeddings, in a table that the line above keeps as it was.
        vars(module).update({k: copy.copy(v) for k, v in vars(module).items() if "_hooks" in k})
    enable = next(getattr(model, f"{n}_enable") for n in names if hasattr(model, f"{n}_enable"))
    options = dict(getattr(args, f"{asked}_kwargs", None) or {})
    own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
    enable(options or None, **own)


def _plain_backward(loss: torch.Tensor, **_: object) -> None:
    loss.backward()


def _wrapped(trainer: Any) -> Any:
    model = trainer.model
    if trainer.args.n_gpu > 1 and not getattr(model, "is_quantized", False):
        return torch.nn.DataParallel(model)
    if trainer.args.torch_compile:
        return torch.compile(model, **trainer.accelerator.state.dynamo_plugin.to_kwargs())
    return model


@contextmanager
def training_step(
    trainer: Any, samples_per_update: int
) -> Iterator[tuple[Callable[[Any], None], list[Any]]]:
    """The step, and what it changes. Afterwards the Trainer and its model are set up as before."""
    args, compute_loss, due = trainer.args, trainer.compute_loss, 0

    def loss_in_mixed_precision(*given: Any, **named: Any) -> Any:
        with trainer.accelerator.autocast():
            return compute_loss(*given, **named)

    def step(batch: Any) -> None:
        """The first one updates the weights too, so that the optimizer has taken its memory."""
        nonlocal due
        tensors = (each for each in leaves(batch) if isinstance(each, torch.Tensor) and each.ndim)
        samples = next(map(len, tensors), trainer.args.train_batch_size)
        trainer.training_step(model, batch, *[None] * counts_items)
        if (due := due - samples) <= 0:
            due = samples_per_update
            if args.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
            if trainer.optimizer:
                trainer.optimizer.step()
            model.zero_grad()

    with ExitStack() as stack:
        stand_ins = {
            "compute_loss": loss_in_mixed_precision,
            "current_gradient_accumulation_steps": args.gradient_accumulation_steps,
            "_get_learning_rate": lambda: args.learning_rate,
        }
        stack.enter_context(attributes_restored(trainer))  # This drops the optimizer made below.
        vars(trainer).update(stand_ins)
        # accelerate's own would scale the loss for an optimizer that it has not prepared.
        stack.enter_context(attributes_restored(trainer.accelerator))
        trainer.accelerator.backward = _plain_backward
        _checkpoint_activations(trainer.model, args, stack)
        if not any(kind in args.optim for kind in _STEP_IN_BACKWARD):
            trainer.create_optimizer()
        model = _wrapped(trainer)
        counts_items = "num_items_in_batch" in inspect.signature(trainer.training_step).parameters
        # DistributedDataParallel will keep a second copy of the gradients.
        trained = (each for each in model.parameters() if each.requires_grad)
        buckets = [torch.empty_like(each) for each in trained if args.world_size > 1]
        stack.callback(buckets.clear)
        yield step, [trainer.model, trainer.optimizer]
