"""What a step asks of each card, watched on the meta device, where any read of a value by the host raises an error."""

import random
from collections import Counter
from functools import cache

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import batchwright
from batchwright.batching.grouping import LayoutPlan
from batchwright.batching.layouts import micro_batch
from batchwright.batching.steps import Steps
from batchwright.example import IGNORE, Example
from batchwright.inference.batches import BatchLimits
from batchwright.inference.generation import Generator
from batchwright.model import upstream
from batchwright.model.fast import backend as backends
from batchwright.model.kernels import varlen
from batchwright.model.passes.loss import ModelWithLoss, Shortcuts
from batchwright.model.patching import evaluating
from batchwright.model.weights.loading import enable_gradient_checkpointing
from support.architectures import ARCHITECTURES, build
from support.cards import CARDS, check_efficient, check_flash
from support.heads import HEADS
from support.oracle import lay_out, step_examples

MICRO_BATCH = 16384
# Qwen2.5-0.5B at a quarter of its depth. That counts against us, since what we add once a pass weighs more.
QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "head_dim": 64, "vocab_size": 151936}
QWEN |= {"num_hidden_layers": 6, "max_position_embeddings": 32768}
OPERATORS = {"batchwright::attend": varlen._attend, "batchwright::attend_backward": varlen._attend_backward}
VARLEN = {"T4": "efficient", "Ampere under Windows": "efficient", "H100": "flash"}


class Operators(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card, self.count, self.varlen = card, 0, Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "batchwright":
            with self:  # count what is inside it
                return OPERATORS[operator.name()]._init_fn(*args, **kwargs or {})
        self.count += 1
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) <= 1, f"{operator} mixes devices"
        if operator.overloadpacket is upstream.flash_attention()[0]:
            check_flash(self.card, *args[:5])
            self.varlen["flash"] += 1
        elif operator.overloadpacket is upstream.efficient_attention()[0]:
            check_efficient(self.card, *args[:6])
            self.varlen["efficient"] += 1
        elif operator.overloadpacket is upstream.efficient_attention()[1]:
            check_efficient(self.card, *args[1:5], *args[6:8])
            return *map(torch.empty_like, args[1:4]), None  # torch's meta version lacks one of the operator's arguments
        return operator(*args, **kwargs or {})


class DenseCalls(TorchFunctionMode):
    """Notes the kernel that the card would take for each dense call. On meta it is one operator, as on a card."""

    def __init__(self, card):
        super().__init__()
        self.card, self.kernels = card, Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch._C._nn.scaled_dot_product_attention:
            self.kernels[self.card.sdpa_kernel(*args, **kwargs or {})] += 1
            if args[0].is_meta and args[0].shape[1] == args[1].shape[1]:
                return torch.ops.aten._scaled_dot_product_efficient_attention(*args[:3], None, True)[0]
        return function(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _no_trial(monkeypatch):
    """A kernel's one trial reads its result, so it cannot run here."""
    monkeypatch.setattr(backends, "disagreement", lambda *_: None)


def on_meta(card, model_type, **overrides):
    with torch.device("meta"):
        model = build(model_type, **overrides).to(card.dtype)
    module = ModelWithLoss(model, HEADS[ARCHITECTURES[model_type][0]])
    selects = module.head.over_vocabulary
    module.backend, module.shortcuts = card.backend(), Shortcuts(select=selects, chunk=selects, skip_last_mlp=True)
    return module


def watch(card, losses):
    with DenseCalls(card) as dense, Operators(card) as operators:
        for loss in losses:
            loss.backward()
    return operators, dense.kernels


def plan_of(module, layout):
    return LayoutPlan(layout=layout, head=module.head, pass_cost=module.backend.pass_cost)


@cache
def real_steps(file, tokenizer):
    import transformers

    config = transformers.Qwen2Config(**QWEN | {"num_key_value_heads": 2})
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    rows = batchwright.prepare(model, str(file), tokenizer=tokenizer, max_rows=160)
    order = Steps(len(rows), 16, 0)
    return [[Example(rows[i]["input_ids"], rows[i]["labels"]) for i in order.rows_of(step)] for step in range(1, 11)]


def made_up_steps(prefix, longest):
    draw = random.Random(0)
    rows = [[7] * prefix + draw.choices(range(1000), k=draw.randint(10, longest)) for _ in range(16)]
    return [[Example(ids, [IGNORE] * (prefix + 5) + ids[prefix + 5 :]) for ids in rows]]


@pytest.fixture(
    params=["instruct/alpaca_train.json", "chat/train.jsonl", "sql/train.jsonl", (0, 600), (400, 60)], ids=str
)
def steps(request):
    if isinstance(request.param, tuple):
        return made_up_steps(*request.param)
    data = request.getfixturevalue("shared") / "data"
    return real_steps(data / request.param, data / "tokenizers" / "qwen2.5-0.5b")


@cache
def operators_of_a_stock_pass():
    """Their number depends on neither the card nor the batch."""
    model, ids = on_meta(CARDS["T4"], "qwen2", **QWEN).model, torch.empty(16, 64, dtype=torch.long, device="meta")
    # Making the mask would read from the device. Leaving that out counts against us.
    mask = torch.empty(16, 1, 64, 64, dtype=torch.bool, device="meta")
    loss = (model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss for _ in range(1))
    return watch(CARDS["T4"], loss)[0].count


@pytest.mark.parametrize("name", CARDS)
def test_a_step_is_one_fused_call_a_layer_and_about_as_many_operators_as_a_stock_pass(name, steps):
    module = on_meta(CARDS[name], "qwen2", **QWEN)
    largest = max(steps, key=lambda examples: sum(map(module.head.items, examples)))
    operators, dense = watch(CARDS[name], map(module, lay_out(largest, plan_of(module, "shared"), MICRO_BATCH)))
    assert (operators.varlen, dense) == ({VARLEN[name]: QWEN["num_hidden_layers"]}, {})
    assert operators.count <= 1.2 * operators_of_a_stock_pass()


def test_on_a_card_the_padded_layout_takes_one_pass_where_one_fits(steps):
    plan = LayoutPlan(layout="padded", head=HEADS["causal"], pass_cost=CARDS["T4"].backend().pass_cost)
    for examples in steps:
        fits = len(examples) * max(len(example.input_ids) for example in examples) <= MICRO_BATCH
        assert (len(lay_out(examples, plan, MICRO_BATCH)) == 1) == fits


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("mistral", {"head_dim": 12}), ("gemma4_text", {}), ("t5", {}), ("bert", {"hidden_size": 40})],
)
def test_windows_biases_dropout_and_odd_heads_stay_on_fused_kernels(name, model_type, overrides):
    card = CARDS[name]
    module = on_meta(card, model_type, **overrides)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.1
    objective, layout, _ = ARCHITECTURES[model_type]
    operators, dense = watch(card, map(module, lay_out(step_examples(objective), plan_of(module, layout), MICRO_BATCH)))
    assert set(dense) <= {"efficient", "flash"} and (dense or operators.varlen)


@pytest.mark.parametrize("name", CARDS)
def test_the_padded_layout_and_its_repeat_under_checkpointing_stay_on_fused_kernels(name):
    card, kernels = CARDS[name], []
    module = ModelWithLoss(build("llama").to(card.dtype), HEADS["causal"])
    module.backend = card.backend()
    enable_gradient_checkpointing(module.model)
    module.model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda *_: kernels.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    examples = step_examples("causal")
    with DenseCalls(card) as plain:
        module.model(torch.tensor([examples[0].input_ids]))
    assert set(plain.kernels) == {"cudnn" if name == "H100" else "math"}, "what the stock model gets"
    kernels.clear()
    with DenseCalls(card) as dense:
        losses = [module(micro_batch(group, plan_of(module, "padded"))) for group in (examples, examples[:1])]
    sum(losses).backward()
    assert set(dense.kernels) == {"efficient", VARLEN[name]}
    assert kernels == [False] * 4 and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("rows", [1, 3])
def test_generation_stays_on_fused_kernels(monkeypatch, name, rows):
    card = CARDS[name]
    model = build("llama").to(card.dtype)
    monkeypatch.setattr("batchwright.inference.batches.default_backend", lambda _: card.backend())
    monkeypatch.setattr("batchwright.inference.batches.use_cpu_kernels", lambda *_: None)
    generator = Generator(model, [95], BatchLimits(), print, probe_ids=list(range(20, 36)), start=None)
    with evaluating(model), DenseCalls(card) as dense:
        generator.answers([[5] * (10 + row) for row in range(rows)], 3, lambda _: None)
    assert dense.kernels and set(dense.kernels) <= {"efficient", "flash"}
