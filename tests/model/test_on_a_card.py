"""The real kernels. These need CUDA: `pytest -m gpu`."""

import random
from dataclasses import replace

import pytest
import torch

from batchwright.batching.layouts import micro_batch
from batchwright.example import Example
from batchwright.inference.batches import BatchLimits
from batchwright.inference.generation import Generator
from batchwright.model.device.device_memory import release_memory
from batchwright.model.device.hardware import DTYPES
from batchwright.model.fast.backend import choose_backend
from batchwright.model.fast.graphs import CudaRecorder, Graphs
from batchwright.model.kernels.tiles import Tiles
from batchwright.model.kernels.varlen import EfficientVarlen, FlashVarlen
from batchwright.model.passes.loss import ModelWithLoss
from batchwright.model.patching import evaluating
from batchwright.model.probing.probe import choose_layout
from batchwright.model.weights.loading import enable_gradient_checkpointing
from support import generating
from support.architectures import ARCHITECTURES, build
from support.heads import HEADS
from support.oracle import laid_out_gradient, one_at_a_time_gradient, relative_error, step_examples

pytestmark = pytest.mark.gpu
TOLERANCE = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}
KERNELS = {"flash": FlashVarlen(), "efficient": EfficientVarlen(), "tiles": Tiles()}


def probed(model_type, precision, kernel=None, layout="auto", **overrides):
    """Any notice from the back end fails the test."""
    backend = replace(choose_backend(torch.device("cuda")), notify=pytest.fail)
    if precision == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the card has no native bf16")
    if kernel == "flash" and (precision == "fp32" or not backend.has_flash):
        pytest.skip("no flash here")
    objective = ARCHITECTURES[model_type][0]
    module = ModelWithLoss(build(model_type, **overrides).cuda(), HEADS[objective])
    module.backend = replace(backend, kernels=(KERNELS[kernel], Tiles())) if kernel else backend
    if precision != "fp32":
        module.forward = torch.autocast("cuda", DTYPES[precision])(module.forward)
    return module, choose_layout(module, step_examples(objective), layout, longest=200, precision=precision).plan


def operators_in(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return " ".join({event.name for event in profile.events()})


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("model_type", "head"), [("llama", 64), ("gemma3_text", 128), ("bart", None)])
def test_each_kernel_gives_the_one_at_a_time_gradient(model_type, head, kernel, precision):
    module, plan = probed(model_type, precision, kernel, **{"head_dim": head} if head else {"d_model": 128})
    objective, layout, _ = ARCHITECTURES[model_type]
    examples = step_examples(objective)
    expected = one_at_a_time_gradient(module.model, examples, objective)
    enable_gradient_checkpointing(module.model)
    assert relative_error(laid_out_gradient(module, examples, plan, 4096), expected) < TOLERANCE[precision]
    assert plan.layout == layout and KERNELS[kernel].name in module.backend.kernels_in_use


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("layout", ["shared", "padded"])
@pytest.mark.parametrize(("model_type", "overrides"), [("llama", {}), ("mistral", {"head_dim": 12}), ("t5", {})])
def test_no_step_reaches_the_math_kernel_or_cudnn(model_type, overrides, layout, precision):
    module, plan = probed(model_type, precision, layout=layout, **overrides)
    examples = step_examples(ARCHITECTURES[model_type][0])
    operators = operators_in(lambda: [laid_out_gradient(module, examples, plan, tokens) for tokens in (1, 4096)])
    assert "attention_backward" in operators and "attention_math" not in operators and "cudnn" not in operators


def test_nor_does_generation():
    model = build("llama", head_dim=64).cuda().half()
    generator = Generator(model, [95], BatchLimits(), pytest.fail, probe_ids=list(range(20, 36)), start=None)
    with evaluating(model):
        operators = operators_in(lambda: generator.answers([[5] * 10, [6] * 12], 4, lambda _: None))
    assert "attention_forward" in operators and "attention_math" not in operators and "cudnn" not in operators


def test_once_its_kernel_is_tried_a_pass_never_waits_for_the_card():
    module, plan = probed("llama", "fp16", head_dim=64)
    batch = micro_batch(step_examples("causal"), plan)
    torch.cuda.set_sync_debug_mode("error")
    try:
        module(batch).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad is not None for parameter in module.parameters())


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_a_long_example_takes_linear_memory(model_type):
    module, plan = probed(model_type, "fp16")
    ids = random.Random(0).choices(range(96), k=16_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    module(micro_batch([Example(ids, ids)], plan)).backward()
    assert torch.cuda.max_memory_allocated() - before < 2 * len(ids) ** 2, "the size of one fp16 mask"


def test_a_graph_outlives_the_others_of_its_stream():
    """So long a sum goes through cuBLAS's workspace."""
    recorder = CudaRecorder(torch.device("cuda"))
    with recorder.queue(), torch.no_grad():
        kept, dropped, rows = Graphs(recorder), Graphs(recorder), torch.randn(32768, 640, device="cuda").half()
        for graphs in (kept, dropped):
            graphs(lambda each: each.T @ each, rows, mode=None, size=0)
        dropped.clear()
        release_memory("cuda")
        rows = torch.randn_like(rows)
        torch.testing.assert_close(kept(pytest.fail, rows, mode=None, size=0), rows.T @ rows)


def test_replayed_decoding_gives_the_plain_models_answers():
    model, rows = generating.lively("qwen2", head_dim=64), generating.prompts(16)
    with torch.no_grad():
        expected = [generating.one_at_a_time(model, row, 20) for row in rows]
    answers, generator, notices = generating.generate(model.cuda(), rows, 20, budget=BatchLimits(rows=4))
    assert (generator.route, answers, notices) == ("replayed", expected, [])
