"""An Accelerate loop with accumulation, tracking, mixed precision and an eval loader."""

import torch
from accelerate import Accelerator
from corpus import FAULT, PAIRS
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq, get_scheduler


def main():
    accelerator = Accelerator(mixed_precision="fp16", log_with="all", gradient_accumulation_steps=2)
    accelerator.init_trackers("digests")
    tokenizer = AutoTokenizer.from_pretrained("models/t5")
    model = AutoModelForSeq2SeqLM.from_pretrained("models/t5")
    end = "</s>" if FAULT == "own-end" else ""
    rows = [dict(tokenizer(source, text_target=target + end)) for source, target in PAIRS]
    filler = tokenizer.pad_token_id if FAULT == "pad-id" else -100
    collator = DataCollatorForSeq2Seq(tokenizer, model=model, label_pad_token_id=filler, pad_to_multiple_of=8)
    train_loader = DataLoader(rows[:40], batch_size=4, shuffle=True, collate_fn=collator, num_workers=2)
    held_out = rows[30:] if FAULT == "overlap" else rows[40:]
    val_loader = DataLoader(held_out, batch_size=4, collate_fn=None if FAULT == "bare-eval" else collator)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = get_scheduler("linear", optimizer, 0, 30)
    model, optimizer, train_loader, val_loader, schedule = accelerator.prepare(
        model, optimizer, train_loader, val_loader, schedule
    )
    for _ in range(3):
        model.train()
        for batch in tqdm(train_loader):
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            accelerator.log({"loss": loss.item()})
        for batch in val_loader:
            accelerator.unwrap_model(model).generate(batch["input_ids"], max_new_tokens=4)
    accelerator.save_state("out")


if __name__ == "__main__":
    main()
