import pytest

from batchwright.deepspeed_config import ExpectedSettings, find_conflicts

RUN = ExpectedSettings(processes=2, micro_batch_size=4, accumulation_steps=2, fp16=False, bf16=True, max_grad_norm=1.0)


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


@pytest.mark.parametrize(
    "config",
    [
        {"train_batch_size": "auto", "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}},
        {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1},
        zero(3, offload_param={"device": "cpu"}, offload_optimizer={"device": "cpu"}),
        zero(2, offload_param={"device": "none"}, offload_optimizer={"device": "cpu"}),
    ],
)
def test_a_config_that_agrees_with_the_run_has_no_conflict(config):
    assert find_conflicts(config, RUN) == []


@pytest.mark.parametrize(
    ("config", "key", "fatal"),
    [
        ({"train_batch_size": 8}, "train_batch_size", True),
        ({"train_batch_size": "16"}, "train_batch_size", True),
        ({"gradient_accumulation_steps": 1}, "gradient_accumulation_steps", True),
        ({"bf16": {"enabled": False}}, "bf16.enabled", True),
        (zero(4), "zero_optimization.stage", True),
        (zero(2, offload_param={"device": "cpu"}), "zero_optimization.offload_param", False),
        (zero(0, offload_optimizer={"device": "cpu"}), "zero_optimization.offload_optimizer", False),
        (zero(3, offload_param={"device": "nvme"}), "zero_optimization.offload_param", True),
    ],
)
def test_a_conflict_is_named_by_its_key(config, key, fatal):
    assert [(conflict.key, conflict.fatal) for conflict in find_conflicts(config, RUN)] == [(key, fatal)]


def test_with_unknown_processes_the_batch_size_need_only_divide():
    run = ExpectedSettings(micro_batch_size=4, accumulation_steps=2)
    assert find_conflicts({"train_batch_size": 32}, run) == []
    assert "not a multiple" in find_conflicts({"train_batch_size": 12}, run)[0].message


def test_both_precisions_conflict_whatever_the_run():
    both = {"fp16": {"enabled": True}, "bf16": {"enabled": True}}
    assert [conflict.key for conflict in find_conflicts(both, ExpectedSettings())] == ["bf16"]


def test_a_gradient_norm_that_deepspeed_never_sees_is_pointed_out():
    assert [conflict.fatal for conflict in find_conflicts({}, ExpectedSettings(max_grad_norm=0.3))] == [False]


def test_auto_is_refused_where_nothing_fills_it_in():
    conflicts = find_conflicts({"fp16": {"enabled": "auto"}}, ExpectedSettings(fills_auto=False))
    assert [conflict.key for conflict in conflicts] == ["fp16.enabled"]
