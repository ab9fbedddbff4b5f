"""Errors that people meet in training and that no rule finds, because their cause is the machine or the set-up."""

from dataclasses import dataclass

from batchwright.checks.rules.base import matches


@dataclass(frozen=True)
class CommonError:
    name: str
    patterns: tuple[str, ...]
    cause: str
    cures: tuple[str, ...]


COMMON_ERRORS = (
    CommonError(
        "out-of-memory",
        ("out of memory", "OutOfMemoryError", r"\bOOM\b", "CUBLAS_STATUS_ALLOC_FAILED"),
        "The GPU cannot hold the weights, their gradients, the optimizer's state and one batch's activations. Full "
        "training with Adam takes about 16 bytes a weight before any activation.",
        (
            "Halve the batch size and double the accumulation steps; cut the longest rows.",
            "Switch on gradient checkpointing, and bf16 where the GPU has it.",
            "If one row fails too, the weights are the problem: use LoRA, then 4-bit loading, then ZeRO-3 or FSDP.",
            "If it fails in evaluation, Trainer is gathering all logits: pass preprocess_logits_for_metrics.",
            "If memory grows with each step, a tensor is being kept: add up loss.item(), not loss.",
            "`batchwright train` sizes its micro-batches to the memory that there is.",
        ),
    ),
    CommonError(
        "killed",
        (r"^Killed$", r"SIGKILL|exitcode\s*:? -9|exit code 137", "can't allocate memory", r"\bMemoryError"),
        "The machine ran out of main memory, and the system ended the process.",
        (
            "Load the model in 16 bits; each process holds a copy while it loads.",
            "Use fewer DataLoader workers, and keep the data in a `datasets.Dataset`, which stays on disk.",
        ),
    ),
    CommonError(
        "shared-memory",
        ("insufficient shared memory", "killed by signal: Bus error", "unable to (write to file|allocate shared)"),
        "DataLoader workers hand over batches through /dev/shm, which is small in a container.",
        ("Start the container with --shm-size=8g, or set num_workers=0.",),
    ),
    CommonError(
        "two-devices",
        ("Expected all tensors to be on the same device", "Placeholder storage has not been allocated on MPS"),
        "The model is on one device, and a batch, a new layer or a loss's class weights are on another.",
        (
            "Move every tensor of the batch with .to(model.device), and keep the result.",
            'With device_map="auto", do not move the model or wrap it in DataParallel.',
        ),
    ),
    CommonError(
        "two-dtypes",
        ("mat1 and mat2 (must|to) have the same dtype", "expected scalar type (Half|BFloat16|Float) but found"),
        "Layers of two precisions meet. transformers 5 loads a checkpoint as it was saved, and new layers are float32.",
        ("Load with dtype=torch.float32, or run the pass under autocast (bf16=True in a Trainer).",),
    ),
    CommonError(
        "no-gpu",
        ("not compiled with CUDA", "Found no NVIDIA driver", "No CUDA GPUs are available", "no kernel image is avail"),
        "This build of torch has no code for the GPU, or the process cannot see one.",
        ("Check nvidia-smi and CUDA_VISIBLE_DEVICES, then install the build of torch for that GPU and driver.",),
    ),
    CommonError(
        "no-bf16",
        ("setup doesn't support bf16", "does not support bfloat16"),
        "bfloat16 needs an Ampere GPU or a later one; a T4 or V100 has only float16.",
        ("Set bf16=False and fp16=True. T5 and Gemma overflow in float16: train those in float32.",),
    ),
    CommonError(
        "gated-model",
        ("gated repo", "GatedRepoError", "is not a local folder and is not a valid model identifier", "40[13] Client"),
        "The hub does not give this repository to you: its name is wrong, it is private, or it has terms to accept.",
        ("Check the name, accept the terms on its page, and set HF_TOKEN to a token that may read it.",),
    ),
    CommonError(
        "unknown-architecture",
        ("Transformers does not recognize this architecture", "requires you to execute the .* file"),
        "The model is newer than the installed transformers, or brings code of its own.",
        ("Upgrade transformers. Pass trust_remote_code=True only for code that you have read.",),
    ),
    CommonError(
        "checkpoint-shapes",
        ("size mismatch for .*copying a param", "ignore_mismatched_sizes"),
        "The checkpoint has another number of classes or tokens than the model that is to take it.",
        (
            "For a new head, pass ignore_mismatched_sizes=True.",
            "For added tokens, resize the base model's embeddings before you load the adapter.",
        ),
    ),
    CommonError(
        "ranks-out-of-step",
        ("collective operation timeout", "Expected to have finished reduction", "NCCL (error|timeout)"),
        "The processes did not make the same calls: one crashed, had fewer batches, or left some weights unused.",
        (
            "Read the first error of each rank; the timeout is only its consequence.",
            "Do not evaluate or gather on one rank alone. For unused weights, set find_unused_parameters=True.",
        ),
    ),
    CommonError(
        "second-backward",
        ("backward through the graph a second time", "modified by an inplace operation"),
        "A tensor of an earlier step is still part of this step's loss, or was changed in place after it was used.",
        ("Detach whatever is carried from step to step, and write x = x + y in place of x += y.",),
    ),
    CommonError(
        "workers-on-windows",
        ("finished its bootstrapping phase", "Can't (pickle|get) local object"),
        "On Windows and macOS each DataLoader worker imports the script anew, and gets its collator by pickle.",
        ('Put the training under `if __name__ == "__main__":`, and define the collator at the top level.',),
    ),
    CommonError(
        "disk-full",
        ("No space left on device", "PytorchStreamWriter failed writing"),
        "Checkpoints or the cache have filled the disk. A checkpoint with Adam's state is three times the model.",
        ("Set save_total_limit, and move the cache with HF_HOME.",),
    ),
)


def common_errors_for(text: str) -> list[CommonError]:
    return [error for error in COMMON_ERRORS if matches(error.patterns, text)]
