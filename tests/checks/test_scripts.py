"""Scripts in many styles. Each is sound as it stands; an argument puts in a fault, or a harmless variation."""

from pathlib import Path

import pytest
import transformers
from packaging.version import Version

SCRIPTS = Path(__file__).parent / "scripts"
OLD_STACK = Version(transformers.__version__) < Version("5")
CASES = {
    "accelerate_t5": {
        "pad-id": "padding-in-loss",
        "own-end": "duplicate-special-token",
        "overlap": "eval-leak",
        "bare-eval": "ragged-batch",
    },
    "manual_gpt2": {
        "by-id": "eos-not-learned",
        "no-shift": "labels-shifted",
        "long-row": "sequence-too-long",
        "left": "wrong-padding-side",
    },
    "weighted_loss_llama": {"gather": "", "unmasked": "padding-in-loss"},
    "own_head_bert": {
        "frozen-backbone": "",
        "half-backbone": "",
        "unflattened": "extra-dimension",
        "late-label": "label-out-of-range",
        "float-label": "label-type-mismatch",
        "no-mask": "missing-attention-mask",
        "other-model": "nothing-trainable",
    },
    "qlora": {
        "no-adapter": "nothing-trainable",
        "second-start": "duplicate-special-token",
        "no-end": "eos-not-learned",
    },
    "sft_chat": {
        "rendered": "duplicate-special-token",
        "old-argument": "removed-argument",
        "wrapped": "packing-leak",
        "marked": "",
    },
    "streamed_blocks": {"stray-id": "token-out-of-range", "no-labels": "missing-labels"},
    "tagger": {
        "two-evals": "",
        "padded-with-o": "padding-in-loss",
        "by-word": "labels-misaligned",
        "unfiltered": "metrics-decode-ignore-index",
    },
    "bart_summaries": {"baseline": "", "same-step": "labels-shifted", "raw-decode": "metrics-decode-ignore-index"},
    "roberta_mlm": {"off-by-one": "sequence-too-long"},
    "custom_trainer": {
        "accumulates": "",
        "pads-count": "padding-in-loss",
        "no-weights": "column-dropped",
        "old-signature": "removed-argument",
    },
    "decoder_classifier": {
        "scores": "",
        "no-pad": "no-pad-token",
        "other-pad": "no-pad-token",
        "names": "label-type-mismatch",
        "gap": "label-type-mismatch missing-labels",
        "all-splits": "dataset-not-examples",
        "frame": "dataset-not-examples dataset-not-tokenized",
    },
    "flattened": {"no-positions": "packing-leak", "with-mask": "packing-leak"},
    "dialogue": {"left": "wrong-padding-side", "short": "no-supervised-tokens prompt-truncated eos-not-learned"},
    "distributed_loop": {"other-name": "missing-labels", "unpadded": "ragged-batch", "lists": "batch-not-tensors"},
    "extractive_qa": {"choices": ""},
    "own_network": {"unpadded": "ragged-batch"},
    "deepspeed_engine": {"sums": "deepspeed-conflict"},
}
WARNINGS = {("accelerate_t5", ""), ("custom_trainer", "accumulates")}
ON_THE_OLD_STACK = {("flattened", ""): "packing-leak"}  # there, only flash attention reads position_ids


def cases():
    for script, variants in CASES.items():
        marks = [pytest.mark.slow] * (script == "deepspeed_engine")
        for variant, errors in {"": "", **variants}.items():
            yield pytest.param(script, variant, errors, id=f"{script}-{variant or 'sound'}", marks=marks)


@pytest.mark.parametrize(("script", "variant", "errors"), list(cases()))
def test_exactly_the_fault_that_was_put_in_is_found(script, variant, errors, check_file, workspace):
    if OLD_STACK and (script == "deepspeed_engine" or variant in ("wrapped", "marked")):
        pytest.skip("needs DeepSpeed, or a newer TRL")
    errors = ON_THE_OLD_STACK.get((script, variant), errors) if OLD_STACK else errors
    report = check_file(SCRIPTS / f"{script}.py", *[variant] * bool(variant), stream_rows=200)
    assert ({finding.rule for finding in report.errors}, report.failure) == (set(errors.split()), None), (
        report.to_json()
    )
    assert not any("rest of the loop" in note for note in report.not_covered), report.not_covered
    assert [path.name for path in workspace.iterdir()] == ["models"]
    if not errors:
        warned = {finding.rule for finding in report.findings}
        expected = {"accumulation-scale"} if (script, variant) in WARNINGS else set()
        assert warned == expected, report.to_json()
