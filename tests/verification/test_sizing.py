import pytest
import transformers

from batchwright.model.device.hardware import Hardware
from batchwright.verification import sizing
from batchwright.verification.shrinking import Ladder
from batchwright.verification.specimens import named_specimen, timed_specimen
from batchwright.verification.suite import precisions_of

GIB = 2**30
T4 = Hardware(device="cuda", name="T4", device_memory=14 * GIB, host_memory=12 * GIB, fast_fp16=True)
H100 = Hardware(device="cuda", name="H100", device_memory=78 * GIB, host_memory=99 * GIB, native_bf16=True)


def named(folder, model_type, **settings):
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    return named_specimen(str(folder), trust_remote_code=False)


@pytest.mark.parametrize(("card", "precision", "rate"), [(T4, "fp16", 20e12), (H100, "bf16", 600e12)])
def test_a_card_times_a_model_of_the_size_of_qwen_half_billion_uncut(monkeypatch, card, precision, rate):
    monkeypatch.setattr(sizing, "product_rate", lambda *_: rate)
    specimen = timed_specimen("cuda")
    assert specimen.parameters == 494_032_768
    assert sizing.Sizing(card, sizing.ON_A_CARD).steps_fit(specimen, precision)
    assert ("bf16" in precisions_of(card, specimen)) == card.native_bf16


def test_a_model_is_cut_only_as_far_as_memory_or_time_demand_and_that_is_said(monkeypatch, tmp_path):
    def layers(card, rate):
        monkeypatch.setattr(sizing, "product_rate", lambda *_: rate)
        fitted = ladder.largest(lambda each: sizing.Sizing(card, sizing.ON_A_CARD).steps_fit(each, "fp16"))
        return fitted.layers, ladder.note(fitted, "speed")

    ladder = Ladder(named(tmp_path, "llama", num_hidden_layers=8)[0])
    assert layers(H100, 600e12) == (8, [])
    for card, rate in ((T4, 600e12), (H100, 30e12)):
        kept, (note,) = layers(card, rate)
        assert kept < 8 and f"num_hidden_layers 8 to {kept}" in note


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gpt_oss", "bart"])
def test_a_cut_keeps_the_kinds_of_layer_and_the_size_of_a_head(tmp_path, model_type):
    def traits(config):
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return head, set(getattr(config, "layer_types", ()))

    whole = named(tmp_path, model_type)[0]
    cut = Ladder(whole).largest(lambda each: each.parameters < 3e7)
    assert cut.parameters < 3e7 and traits(cut.config) == traits(whole.config)


def test_what_is_changed_in_a_config_is_noted(tmp_path):
    specimen, notes = named(tmp_path, "gemma3", quantization_config={"quant_method": "awq"})
    assert specimen.config.model_type == "gemma3_text" and "text model" in notes[0] and "quantized" in notes[1]
    specimen, (note,) = named(tmp_path, "opt")
    assert (specimen.config.activation_function, specimen.config.dropout) == ("gelu", 0) and "ReLU" in note
