"""One racer in this process: `python racers.py JOB.json RACER RUN_LENGTH [whole]`. Writes its result beside the job.

batchwright  `train` with its defaults, planned for a run of RUN_LENGTH steps and ended after the timed ones
stock        TRL, sentence-transformers or Trainer: bf16, fused AdamW, padded, with no gradient checkpointing
tuned        TRL with no padding, variable-length flash attention and Liger's kernels
unsloth      Unsloth with no padding and no gradient checkpointing. In full tuning its weights are bf16, not fp32
speed_up     `stock`, on a model that went through `batchwright.speed_up`
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sized
from pathlib import Path
from typing import Any

RACERS = ("batchwright", "stock", "tuned", "unsloth", "speed_up")
CAUSAL_ONLY = ("tuned", "unsloth")
WARM_UP = 5

Job = dict[str, Any]


class Stopwatch:
    """It times from one update's end to another's by the card's own clock, so that a racer may work ahead."""

    def __init__(self, job: Job) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._job = job
        self._ends: list[Any] = []
        self._hook = register_optimizer_step_post_hook(self._after_update)

    def _after_update(self, *_: object) -> None:
        import torch

        self._latest: Any = time.perf_counter()
        if torch.cuda.is_available():
            self._latest = torch.cuda.Event(enable_timing=True)
            self._latest.record()

    def after_step(self, step: int) -> bool:
        """Whether that was the last of the timed ones."""
        if step in (WARM_UP, self._job["steps"]):
            self._ends.append(self._latest)
        return bool(step == self._job["steps"])

    def result(self) -> dict[str, float]:
        import torch

        self._hook.remove()
        start, end = self._ends
        if torch.cuda.is_available():
            end.synchronize()
        seconds = start.elapsed_time(end) / 1000 if torch.cuda.is_available() else end - start
        examples = self._job["examples"]
        timed = examples[WARM_UP * len(examples) // self._job["steps"] :]
        tokens = sum(len(example["input_ids"]) for example in timed)
        if self._job["objective"] == "seq2seq":
            tokens += sum(len(example["labels"]) for example in timed)
        return {
            "tokens_per_second": tokens / seconds,
            # A graph's memory counts as allocated only while it is recorded.
            "peak_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0,
        }


def race(job: Job, racer: str, run_length: int, output: Path) -> dict[str, float]:
    watch = Stopwatch(job)
    if racer == "batchwright":
        ends = [lambda line: watch.after_step(line["step"])]
        _ours(job, job["rows"], output, max_steps=max(run_length, job["steps"]), eval_fraction=0, callbacks=ends)
    else:
        _peer(job, racer, job["steps"], watch.after_step, output)
    return watch.result()


def whole_run(job: Job, racer: str, steps: int, output: Path) -> dict[str, float]:
    """batchwright takes the whole file with its defaults, evaluations included. A peer takes as many `steps`."""
    if racer == "batchwright":
        steps = _ours(job, job["file"], output).metrics["steps"]
    else:
        _peer(job, racer, steps, bool, output)
    return {"steps": steps, "saved_at": max(file.stat().st_mtime for file in output.glob("*.safetensors"))}


def _ours(job: Job, data: str, output: Path, **options: Any) -> Any:
    import batchwright

    options |= job["options"] | {"batch_size": job["batch_size"], "lora": job["lora"]}
    return batchwright.train(job["model"], data, output_dir=output, **options)


def _peer(job: Job, racer: str, steps: int, after_step: Callable[[int], object], output: Path) -> None:
    import datasets
    import torch
    import transformers

    import batchwright

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, _arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            after_step(state.global_step)

    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
    rows = job["peer_rows"] or job["batch_size"]
    arguments = {
        "output_dir": output,
        "max_steps": steps,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": job["batch_size"] // rows,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "bf16": torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
    }
    examples = datasets.Dataset.from_list(job["examples"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    model = _unsloth_model(job) if racer == "unsloth" else _model(job, racer)
    if racer == "speed_up":
        batchwright.speed_up(model)
    if job["objective"] == "prefer":
        from contestants import preference_trainer

        trainer = preference_trainer(job | {"attention": None}, model, arguments)
    elif job["objective"] == "embed":
        trainer = _embedding_trainer(job, model, tokenizer, arguments)
    elif job["objective"] == "causal":
        import trl

        is_padded = racer not in CAUSAL_ONLY
        config = trl.SFTConfig(
            **arguments,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            padding_free=not is_padded,
            pad_to_multiple_of=8 if is_padded else None,
            use_liger_kernel=racer == "tuned",
        )
        vars(examples)["_unsloth_truncated_to"] = job["options"]["max_length"]  # without it, Unsloth pads after all
        trainer = trl.SFTTrainer(model, config, train_dataset=examples, processing_class=tokenizer)
    else:
        collator = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)
        if job["objective"] == "seq2seq":
            collator = transformers.DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8)
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, examples)
    trainer.add_callback(Callback)
    trainer.train()
    trainer.save_model()


def _embedding_trainer(job: Job, model: Any, tokenizer: Any, arguments: dict[str, Any]) -> Any:
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    texts = tokenizer.batch_decode([example["input_ids"] for example in job["examples"]], skip_special_tokens=True)
    pairs = datasets.Dataset.from_dict({"query": texts[::2], "positive": texts[1::2]})
    config = st.SentenceTransformerTrainingArguments(**arguments, batch_sampler=_in_order)
    return st.SentenceTransformerTrainer(model, config, pairs, loss=MultipleNegativesRankingLoss(model))


def _in_order(dataset: Sized, batch_size: int, drop_last: bool, **_: object) -> Iterable[list[int]]:
    from torch.utils.data import BatchSampler

    return BatchSampler(range(len(dataset)), batch_size, drop_last)


def _model(job: Job, racer: str) -> Any:
    import torch
    import transformers
    from contestants import load_model

    if job["objective"] == "embed":
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(job["model"])
    transformers.AttentionInterface.register("varlen", _variable_length_flash)
    dtype = torch.bfloat16 if job["lora"] and torch.cuda.is_available() else torch.float32
    return load_model(job | {"attention": "varlen" if racer == "tuned" else None}, dtype)


def _variable_length_flash(
    _module: Any, *states: Any, scaling: float | None = None, **options: Any
) -> tuple[Any, None]:
    """torch's own copy of the flash-attn package's kernel."""
    from batchwright.model import upstream

    starts = options["cu_seq_lens_q"]
    longest = options["max_length_q"]
    rows = [each[0].transpose(0, 1).bfloat16() for each in states[:3]]
    output, *_ = upstream.flash_attention()[0](*rows, starts, starts, longest, longest, 0.0, True, False, scale=scaling)
    return output[None], None


def _import_unsloth() -> None:
    """It must come before the libraries that it patches."""
    import inspect

    from torch.nn.attention import varlen

    # It takes torch's variable-length kernel only if that has this argument, which torch 2.11 neither has nor needs.
    plain = varlen.varlen_attn
    if "enable_gqa" not in inspect.signature(plain).parameters:
        varlen.varlen_attn = lambda *tensors, enable_gqa=False, **options: plain(*tensors, **options)
    import unsloth  # noqa: F401


def _unsloth_model(job: Job) -> Any:
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(
        job["model"],
        max_seq_length=job["options"]["max_length"],
        load_in_4bit=False,
        full_finetuning=not job["lora"],
        use_gradient_checkpointing=False,
    )
    if not job["lora"]:
        return model
    return FastLanguageModel.get_peft_model(model, r=job["lora"], use_gradient_checkpointing=False)


if __name__ == "__main__":
    job_file = Path(sys.argv[1])
    if sys.argv[2] == "unsloth":
        _import_unsloth()
    run = whole_run if sys.argv[4:] == ["whole"] else race
    figures = run(json.loads(job_file.read_bytes()), sys.argv[2], int(sys.argv[3]), job_file.with_name(sys.argv[2]))
    job_file.with_name("result.json").write_text(json.dumps(figures), encoding="utf-8")
