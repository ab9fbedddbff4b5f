"""Text to SQL with the stock `Trainer`. Batchwright only encodes the rows and pads the batches.

python examples/stock_trainer.py Qwen/Qwen2.5-Coder-0.5B b-mc2/sql-create-context runs/stock-trainer
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import batchwright

PROMPT = "{context}\nQuestion: {question}\nSQL Query:\n"


def main(name, data, output_dir, epochs=1):
    tokenizer = AutoTokenizer.from_pretrained(name)
    splits = batchwright.prepare(name, data, input=PROMPT, target="answer", max_rows=2000, eval_fraction=0.05)

    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        args=TrainingArguments(output_dir, num_train_epochs=epochs, learning_rate=1e-4, save_strategy="no"),
        train_dataset=splits["train"],
        eval_dataset=splits["eval"],
        data_collator=batchwright.Collator(tokenizer),
        processing_class=tokenizer,
    )
    trainer.train()
    print(trainer.evaluate())
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
