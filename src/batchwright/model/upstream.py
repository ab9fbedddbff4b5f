"""Every private name of another library that Batchwright relies on.

Any of them may go in a new release of its library. tests/model/test_upstream.py proves that each still exists, and that
no other module uses one. A library is imported where it is used, since `check` also runs on older ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import PreTrainedConfig, Trainer

    from batchwright.model_types import Model

# transformers: attributes of a config
ATTENTION = "_attn_implementation"
STORED_ATTENTION = "_attn_implementation_internal"
# transformers: attributes of a model or of its layers
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
LOSS_FUNCTION = "_loss_function"
FROM_CONFIG = "_from_config"
# transformers: true of a weight that was read, and of a layer that needs no random values
HAS_ITS_VALUES = "_is_hf_initialized"
# transformers: a method of a tokenizer
PADDING_STRATEGIES = "_get_padding_truncation_strategies"
# transformers and TRL: attributes of a trainer, and of its arguments
KEPT_COLUMNS = "_signature_columns"
TRL_METRICS = "_metrics"
GPU_COUNT = "_n_gpu"
# torch: methods of a module
REPLICATE = "_replicate_for_data_parallel"
CALL_WITH_HOOKS = "_call_impl"
# torch: attributes of a module
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Ollama: keys of a chat request and of its reply
RENDER_ONLY = "_debug_render_only"
RENDERED = "_debug_info"


def all_modules(root: Any) -> list[Any]:
    """`root.modules()` in another order, and several times faster. Every pass needs it, and a GPU waits meanwhile."""
    found = [root]
    seen = {None, root}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def has_avx512_bf16() -> bool:
    import torch

    return bool(torch.cpu._is_avx512_bf16_supported())


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def uses_attention_interface(model: Model) -> bool:
    return bool(model._can_set_attn_implementation())


def takes_a_static_cache(model: Model) -> bool:
    """transformers' own condition for compiling `generate`."""
    return bool(model._can_compile_fullgraph)


def model_class(auto_class: Any, config: PreTrainedConfig) -> Any:
    """What `auto_class` would build for this config; None where it knows no such model."""
    return auto_class._model_mapping.get(type(config), None)


def compile_chat_template(source: str) -> Any:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)


def optional_hub_file(repository: str, name: str, revision: str | None = None) -> str | None:
    """None where the repository lacks the file, or cannot be reached and nothing is cached."""
    from transformers.utils import cached_file

    found: str | None = cached_file(
        repository,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return found


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """The public `disable_progress_bar()` would hide the hub's download bars as well."""
    from transformers.utils import logging

    before = logging._tqdm_active
    logging._tqdm_active = False
    try:
        yield
    finally:
        logging._tqdm_active = before


def kept_columns(trainer: Trainer) -> list[str]:
    """Those that a Trainer leaves in a row when it removes the unused ones."""
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns)


def column_removing_collator(trainer: Trainer) -> Any:
    return trainer._get_collator_with_removed_columns(trainer.data_collator)


def aligns_special_tokens(trainer: Trainer) -> bool:
    """Whether `train()` gives the model's config the tokenizer's pad token. The function has moved between releases."""
    import transformers

    return hasattr(transformers.trainer, "align_special_tokens") or hasattr(trainer, "_align_special_tokens")


def accelerate_states() -> list[dict[str, object]]:
    """The global state that every Accelerator shares."""
    from accelerate.state import AcceleratorState, PartialState

    return [AcceleratorState._shared_state, PartialState._shared_state]


def link_zero_moments(optimizer: Any) -> None:
    """ZeRO-1 and 2 link moments to parameters after the first group's step, when other groups have none yet."""
    optimizer._hp_optimizer_states_linked = False
    optimizer._lazy_init_hp_params_optimizer_state()


def shard_for_zero(init: Any, parameters: Iterator[Any]) -> None:
    """Through a `deepspeed.zero.Init`, which asks for the next parameter only once it has sharded the last."""
    init._convert_to_zero_parameters(parameters)


def default_store() -> Any:
    import torch

    return torch.distributed.distributed_c10d._get_default_store()


def fake_tensors() -> Any:
    """A context in which tensors have shapes, types and devices, but no values."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def dispatch_mode() -> object:
    from torch.utils._python_dispatch import TorchDispatchMode

    return TorchDispatchMode


def scalar_read() -> object:
    """The operator behind `Tensor.item()`."""
    import torch

    return torch.ops.aten._local_scalar_dense.default


def grouped_product() -> object:
    """The operator behind the experts of a mixture. None in a release of torch without it."""
    import torch

    return getattr(getattr(torch.ops.aten, "_grouped_mm", None), "default", None)


def device_parser() -> object:
    """The function through which `Module.to` reads its arguments."""
    import torch

    return torch._C._nn._parse_to


def is_stored_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def global_hooks() -> list[dict[int, Any]]:
    from torch.nn.modules import module

    return [getattr(module, f"_global{name}") for name in HOOKS]


def ignores_the_batch(hook: object) -> bool:
    """Whether it is a library's own hook that only fetches weights, keeps outputs or asks for gradients."""
    hook = getattr(hook, "func", hook)
    name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"
    homes = (
        "bitsandbytes.nn.", "deepspeed.runtime.", "torch.autograd.graph.", "torch.distributed.fsdp.",
        "torch.distributed._composable.", "torch.nn.parallel.", "torch.nn.utils.", "torch.utils.module_tracker.",
        "transformers.utils.output_capturing.",
    )  # fmt: skip
    return name.startswith(homes) or (name.startswith(("transformers.", "peft.")) and "make_inputs_require" in name)


def layers_kept_in_fp32(model: nn.Module, *, fp16: bool) -> set[str]:
    """The names of those that transformers would not load in bf16, or in fp16."""
    in_fp16 = getattr(model, "_keep_in_fp32_modules", None) if fp16 else None
    return {*(getattr(model, "_keep_in_fp32_modules_strict", None) or ()), *(in_fp16 or ())}


def is_view(tensor: Tensor) -> bool:
    return bool(tensor._is_view())


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_map_only

    return tree_map_only(torch.Tensor, function, tree)


def tensors_in(tree: object) -> list[Any]:
    """In the order in which `map_tensors` meets them."""
    import torch
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def multiply_all_(tensors: list[Any], factor: float) -> None:
    import torch

    torch._foreach_mul_(tensors, factor)


def leave_open(tensor: Any, dimensions: Iterable[int]) -> None:
    """Have the compiler treat these sizes as unknown, unless the code fixes them. Sizes of 1 stay as they are."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, [dimension for dimension in dimensions if tensor.shape[dimension] > 1])


@contextmanager
def compiler_settings(most_variants: int) -> Iterator[None]:
    """For compiling. DDP's splitting of graphs is for whole models, and would cut a block apart.

    A product's input that cheap arithmetic gives again is not kept for backward, which spares a third of the memory.
    """
    from torch._dynamo import config
    from torch._functorch import config as autograd

    with (
        config.patch(recompile_limit=most_variants, optimize_ddp=False),
        autograd.patch(ban_recompute_materialized_backward=False),
    ):
        yield


def repeatable_kernels() -> dict[str, Any]:
    """Inductor's options under which no choice that changes a result's last bits is made by timing.

    Nor by the number of tokens, as that of mixed-order reductions is, which would compile anew past each threshold.
    """
    from torch._inductor import list_options

    wanted = {
        "deterministic": True,
        "dynamic_scale_rblock": False,
        "shape_padding": False,
        "triton.mix_order_reduction": False,
    }
    return {name: value for name, value in wanted.items() if name in list_options()}


def is_compiler_error(error: Exception) -> bool:
    """Such an error comes before the compiled function has run."""
    from torch._dynamo import exc

    return isinstance(error, exc.TorchDynamoException | exc.FailOnRecompileLimitHit)


def release_cublas_workspaces() -> None:
    """The next product allocates another. torch's compiler does the same around its own recordings."""
    import torch

    torch._C._cuda_clearCublasWorkspaces()


def softmax_backward(upstream: Any, weights: Any) -> Tensor:
    import torch

    return torch._softmax_backward_data(upstream, weights, -1, weights.dtype)


def flash_attention() -> tuple[Any, Any]:
    """CUDA's forward and backward operators, which take sequences of unequal length."""
    import torch

    return torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward


def efficient_attention() -> tuple[Any, Any]:
    """Likewise, for cards and builds without flash."""
    import torch

    return torch.ops.aten._efficient_attention_forward, torch.ops.aten._efficient_attention_backward


def onednn_linear() -> Any:
    """None in a build of torch without it."""
    import torch

    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


def auto_image_processor() -> Any:
    """The top-level name is a stand-in that asks for torchvision, though Pillow alone serves."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor


def processor_without_video(config: Any) -> Any:
    """The class of a chat model's processor. Its part for video would need torchvision, and is never used."""
    import transformers

    whole = transformers.PROCESSOR_MAPPING.get(type(config), None)
    parts = whole.get_attributes() if whole else ()
    if "video_processor" not in parts:
        return transformers.AutoProcessor

    kept = [part for part in parts if part != "video_processor"]
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: kept)})


@contextmanager
def without_transformers_warnings() -> Iterator[None]:
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with without_transformers_bars():
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def install_output_hooks(module: nn.Module) -> None:
    """Do now what transformers does when hidden states are first asked for, as LLaVA asks them of its tower.

    It marks the model then. If the probe took that mark back, each state would later be counted twice.
    """
    from transformers import PreTrainedModel
    from transformers.utils.output_capturing import maybe_install_capturing_hooks

    for part in module.modules():
        if isinstance(part, PreTrainedModel) and part.can_record_outputs:
            maybe_install_capturing_hooks(part)
