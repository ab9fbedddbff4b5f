"""Each private name of another library is in upstream.py alone, and still exists."""

import ast
import inspect
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import batchwright
from batchwright.model import upstream
from support import tiny

OLD_STACK = int(transformers.__version__.partition(".")[0]) < 5
for_training = pytest.mark.skipif(OLD_STACK, reason="only training uses it, and training needs transformers 5")
# The standard library documents these, in spite of their names.
DOCUMENTED = {"_asdict", "_replace", "_getframe", "_exit", "_typeshed"}


def private_names_in(source):
    """Attributes of anything but `self`, names imported from outside, and keywords, that start with one underscore."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super"))):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                yield name
            case ast.ImportFrom(module=module, names=names):
                yield from (*module.split("."), *(alias.name for alias in names))
            case ast.Call(args=[owner, ast.Constant(value=str(name)), *_]) if ast.unparse(owner) != "self":
                yield name if name.isidentifier() else ""


def private(source):
    return {name for name in private_names_in(source) if name[:1] == "_" and name[:2] != "__" and name[1:]} - DOCUMENTED


def test_no_other_module_uses_a_private_name():
    assert private("from a._b import c\nx._y(_z=1)\ngetattr(x, '_w')\nself._own") == {"_b", "_y", "_z", "_w"}
    files = [path for path in Path(batchwright.__file__).parent.rglob("*.py") if path.name != "upstream.py"]
    assert {path.name: found for path in files if (found := private(path.read_text(encoding="utf-8")))} == {}


def test_every_name_in_the_module_is_tested_here():
    own = [n for n, v in vars(upstream).items() if n.isupper() or getattr(v, "__module__", "") == upstream.__name__]
    text = Path(__file__).read_text(encoding="utf-8")
    assert [name for name in own if f"upstream.{name}" not in text] == ["TYPE_CHECKING"]


@pytest.fixture
def trainer(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    return transformers.Trainer(tiny.model("llama"), arguments, train_dataset=[{"input_ids": [1], "other": 2}])


def test_a_trainer_still_removes_columns_in_the_known_way(trainer):
    assert {"input_ids", "labels"} <= set(upstream.kept_columns(trainer))
    assert getattr(trainer, upstream.KEPT_COLUMNS) == upstream.kept_columns(trainer)
    assert list(upstream.column_removing_collator(trainer)([{"input_ids": [1], "other": 2}])) == ["input_ids"]
    assert upstream.aligns_special_tokens(trainer) != OLD_STACK
    setattr(trainer.args, upstream.GPU_COUNT, 3)
    assert trainer.args.n_gpu == 3


@for_training
def test_trl_still_gathers_its_metrics_on_the_trainer():
    import trl

    assert f"self.{upstream.TRL_METRICS} = " in inspect.getsource(trl.SFTTrainer)


def test_the_methods_that_the_checker_wraps_exist():
    assert callable(getattr(transformers.PreTrainedModel, upstream.FROM_CONFIG))
    assert callable(getattr(transformers.PreTrainedTokenizerBase, upstream.PADDING_STRATEGIES))
    assert upstream.device_parser()("cpu")[0] == torch.device("cpu")


def test_a_config_keeps_its_attention_under_the_known_names():
    config = tiny.model("llama").config
    vars(config)[upstream.STORED_ATTENTION] = "ours"
    assert getattr(config, upstream.ATTENTION) == "ours"


@for_training
def test_a_model_reads_the_attributes_that_are_patched():
    model = tiny.model("llama")
    assert upstream.uses_attention_interface(model)
    assert upstream.model_class(transformers.AutoModelForCausalLM, model.config) is type(model)
    setattr(model, upstream.LOSS_FUNCTION, print)
    assert model.loss_function is print
    model.gradient_checkpointing_enable()
    assert upstream.CHECKPOINT_FUNCTION in vars(model.model.layers[0])
    assert type(getattr(model, upstream.REPLICATE)()) is type(model)


def test_hooks_are_kept_in_the_known_places_and_called_by_the_known_method():
    layer, calls = torch.nn.Linear(1, 1), []
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(layer, f"register_{kind}_hook")(lambda *_: calls.append(1))
    assert [len(vars(layer)[name]) for name in upstream.HOOKS] == [1] * 4
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert [list(table.values()) for table in upstream.global_hooks()] == [[], [print], [], []]
    vars(layer)[upstream.CALL_WITH_HOOKS] = len
    assert layer(torch.ones(3)) == 3 and not calls


@for_training
def test_the_hooks_that_libraries_add_in_ordinary_training_are_known():
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from torch.distributed.fsdp import FSDPModule
    from transformers.integrations.neftune import neftune_post_forward_hook

    model = tiny.model("llama")
    model.enable_input_require_grads()
    model(torch.tensor([[3]]), output_hidden_states=True)
    hooks = [hook for module in model.modules() for name in upstream.HOOKS for hook in vars(module)[name].values()]
    assert len(hooks) > 2
    assert all(
        map(upstream.ignores_the_batch, [*hooks, FSDPModule.unshard, DeepSpeedZeRoOffload.setup_zero_stage3_hooks])
    )
    assert not upstream.ignores_the_batch(neftune_post_forward_hook)


def test_a_chat_template_compiles_with_the_filters_of_transformers():
    assert upstream.compile_chat_template("{{ 'é' | tojson }}").render() == '"é"'


def test_an_absent_file_is_none(tmp_path):
    (tmp_path / "there").touch()
    assert upstream.optional_hub_file(str(tmp_path), "there") == str(tmp_path / "there")
    assert upstream.optional_hub_file(str(tmp_path), "absent") is None


def test_the_bars_of_transformers_go_and_come_back():
    before = transformers.logging.is_progress_bar_enabled()
    with upstream.without_transformers_bars():
        assert not transformers.logging.is_progress_bar_enabled()
    assert transformers.logging.is_progress_bar_enabled() == before


def test_accelerate_keeps_its_state_in_the_known_place(trainer):
    assert all(state["device"] == torch.device("cpu") for state in upstream.accelerate_states())


@for_training
def test_both_first_stages_of_zero_link_their_moments_lazily():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    source = inspect.getsource(DeepSpeedZeroOptimizer)
    used = private(inspect.getsource(upstream.link_zero_moments))
    assert len(used) == 2 and all(f"self.{name}" in source for name in used)


@for_training
def test_zero_shards_parameters_one_by_one():
    from deepspeed.runtime.zero.partition_parameters import Init

    (used,) = private(inspect.getsource(upstream.shard_for_zero))
    assert "for param in param_list:" in inspect.getsource(getattr(Init, used))


@for_training
def test_weights_that_were_read_and_layers_that_were_drawn_are_marked(tiny_folder):
    model = transformers.AutoModelForTokenClassification.from_pretrained(tiny_folder("bert"))
    assert getattr(model.get_input_embeddings().weight, upstream.HAS_ITS_VALUES)
    assert getattr(model.classifier, upstream.HAS_ITS_VALUES)


@for_training
def test_operators_on_fake_tensors_can_be_watched():
    seen = []

    class Watching(upstream.dispatch_mode()):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            seen.append(operator)
            return 7 if operator is upstream.scalar_read() else operator(*args, **kwargs or {})

    with upstream.fake_tensors(), Watching():
        rows, experts = torch.empty(2**40, 8).bfloat16(), torch.empty(2, 8, 8).bfloat16()
        assert torch.nn.functional.grouped_mm(rows, experts, offs=torch.empty(2).int()).sum().item() == 7
    assert upstream.grouped_product() in seen


def test_the_default_store_is_that_of_the_process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert [upstream.default_store().add("key", 1) for _ in range(2)] == [1, 2]
    finally:
        torch.distributed.destroy_process_group()


def test_the_private_operators_of_torch_compute_what_the_public_ones_do():
    scores, weight = torch.randn(3, 4, requires_grad=True), torch.randn(2, 4)
    weights, gradient = scores.softmax(-1), torch.randn(3, 4)
    torch.testing.assert_close(
        upstream.softmax_backward(gradient, weights), torch.autograd.grad(weights, scores, gradient)[0]
    )
    if torch.backends.mkldnn.is_available():
        torch.testing.assert_close(
            upstream.onednn_linear()(gradient, weight, None, "none", [], ""), gradient @ weight.T
        )
    upstream.multiply_all_(ones := [torch.ones(1)], 2.0)
    assert upstream.map_tensors(float, {"a": ones, "b": "text"}) == {"a": [2.0], "b": "text"}
    assert upstream.is_view(weight[0]) and not upstream.is_view(weight)


def test_a_buffer_that_is_not_saved_is_told_apart():
    module = torch.nn.BatchNorm1d(2)
    module.register_buffer("scratch", torch.zeros(1), persistent=False)
    assert upstream.is_stored_buffer(module, "running_mean") and not upstream.is_stored_buffer(module, "scratch")


@for_training
def test_cudas_attention_operators_take_sequences_of_unequal_length():
    """tests/support/cards.py checks whole calls against these signatures."""
    assert all("cum_seq_k" in str(operator.default._schema) for operator in upstream.flash_attention())
    assert all("cu_seqlens_k" in str(operator.default._schema) for operator in upstream.efficient_attention())


def test_the_workspaces_of_cublas_are_released_as_the_compiler_releases_them(monkeypatch):
    """A build for CPUs lacks that function."""
    from torch._inductor.cudagraph_trees import clear_cublas_manager

    calls = []
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: calls.append(1), raising=False)
    with clear_cublas_manager():
        upstream.release_cublas_workspaces()
    assert len(calls) == 3


def test_the_quick_walk_finds_each_module_once():
    model = tiny.model("t5")
    model.register_module("absent", None)
    model.again = model.encoder
    assert sorted(map(id, upstream.all_modules(model))) == sorted(map(id, model.modules()))


def test_a_tensor_still_shows_its_hooks():
    plain, hooked, watched = (torch.ones(1, requires_grad=True) for _ in range(3))
    hooked.register_hook(abs)
    watched.register_post_accumulate_grad_hook(print)
    assert [upstream.has_hooks(tensor) for tensor in (plain, hooked, watched)] == [False, True, True]


def test_torch_still_tells_whether_the_processor_has_bf16():
    assert upstream.has_avx512_bf16() == bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def test_ollama_still_knows_the_keys_that_show_its_prompt():
    if not (program := shutil.which("ollama")):
        pytest.skip("needs ollama on PATH")
    binary = Path(program).read_bytes()
    assert all(f'json:"{key}'.encode() in binary for key in (upstream.RENDER_ONLY, upstream.RENDERED))


@for_training
def test_tensors_are_found_in_the_order_in_which_they_are_mapped():
    tree, met = ([torch.zeros(1), "text"], {"key": torch.ones(2)}), []
    upstream.map_tensors(met.append, tree)
    assert [len(tensor) for tensor in upstream.tensors_in(tree)] == [len(tensor) for tensor in met] == [1, 2]


@for_training
def test_a_size_that_is_left_open_needs_no_second_compilation_and_a_limit_raises_a_known_error():
    doubled = torch.compile(lambda values: 2 * values, backend="eager", fullgraph=True, dynamic=False)
    with upstream.compiler_settings(most_variants=1):
        for size in (3, 5):
            upstream.leave_open(values := torch.ones(size), [0])
            assert doubled(values).sum() == 2 * size
        with pytest.raises(Exception, match=r"(?i)recompil|fullgraph") as failure:
            doubled(torch.ones(2, 2))
    assert upstream.is_compiler_error(failure.value) and not upstream.is_compiler_error(RuntimeError())


@for_training
def test_a_compiled_product_does_not_keep_an_input_that_is_cheap_to_compute_again():
    gate, up, weight = (torch.randn(shape, requires_grad=True) for shape in [(9, 16), (9, 16), (16, 4)])
    compiled, kept = torch.compile(lambda: (gate.sin() * up) @ weight, backend="aot_eager"), []
    with upstream.compiler_settings(1), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        compiled()
    assert sum(tensor.numel() for tensor in kept) == gate.numel() + up.numel() + weight.numel()


@for_training
def test_inductor_still_has_a_switch_for_each_choice_that_it_would_time():
    assert upstream.repeatable_kernels().keys() == {
        "deterministic",
        "dynamic_scale_rblock",
        "shape_padding",
        "triton.mix_order_reduction",
    }


@for_training
def test_a_model_still_says_whether_it_takes_a_static_cache():
    assert upstream.takes_a_static_cache(tiny.model("llama"))


def test_t5_keeps_its_output_projections_out_of_fp16_only():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config)
    assert upstream.layers_kept_in_fp32(model, fp16=True) == {"wo"}
    assert upstream.layers_kept_in_fp32(model, fp16=False) == set()


@for_training
def test_hooks_for_hidden_states_are_installed_once():
    model = tiny.model("llama")
    upstream.install_output_hooks(model)
    hooks = len(model.model.layers[0]._forward_hooks)
    states = model(torch.tensor([[3, 4]]), output_hidden_states=True).hidden_states
    assert hooks == len(model.model.layers[0]._forward_hooks) > 0 and len(states) == 3


@for_training
def test_processors_open_without_torchvision(tmp_path):
    transformers.ViTImageProcessorPil().save_pretrained(tmp_path)
    with upstream.without_transformers_warnings():
        assert upstream.auto_image_processor().from_pretrained(tmp_path).size["height"] == 224
        assert transformers.logging.get_verbosity() == transformers.logging.ERROR
    parts = upstream.processor_without_video(transformers.Qwen2VLConfig()).get_attributes()
    assert parts == ["image_processor", "tokenizer"]
