"""Check a Trainer, or a model and a data loader, from inside the user's own program."""

import linecache
from typing import Any

from transformers import Trainer

from batchwright.checks.findings import Report
from batchwright.checks.patching import Patches
from batchwright.checks.places import argument_origin, here, last_call_with
from batchwright.checks.profile import is_stock
from batchwright.checks.subject import Options, Subject
from batchwright.checks.subjects.loader import examine_loader
from batchwright.checks.subjects.trainer import examine_trainer, note_places
from batchwright.checks.tokenization import watch_tokenizers
from batchwright.checks.verdict import report_of
from batchwright.errors import BatchwrightError

_USAGE = "Call check(trainer), or check(model=model, dataloader=loader, tokenizer=tokenizer)."


def check_objects(options: Options, *, trainer: Any, model: Any, loader: Any, tokenizer: Any) -> Report:
    if trainer is None and (model is None or loader is None):
        raise BatchwrightError("There is nothing to check.", _USAGE)
    if trainer is not None and not (isinstance(trainer, Trainer) and model is None and loader is None):
        raise BatchwrightError("The first argument must be a Trainer, with no model or dataloader beside it.", _USAGE)
    if trainer is None and not is_stock(model):
        cure = "Run `batchwright check` on the script, which follows your own training step."
        raise BatchwrightError(f"{type(model).__name__} is not a text model from transformers.", cure)
    caller = here()
    subject = Subject(options, tokenizer=tokenizer, source="".join(linecache.getlines(caller.file)) if caller else "")
    subject.not_covered("How the text was tokenized and cut before this call; `batchwright check` sees that too.")
    with Patches() as patches:
        watch_tokenizers(patches, subject)
        if trainer is not None:
            note_places(subject, last_call_with("train_dataset", caller) or caller)
            examine_trainer(subject, trainer)
        else:
            subject.tokenizer = tokenizer or getattr(getattr(loader, "collate_fn", None), "tokenizer", None)
            subject.places |= {"training": caller, "train": argument_origin(caller, "dataloader", 99)}
            examine_loader(subject, model, loader)
    return report_of(subject)
