"""QLoRA as it is written for a GPU: 4 bits, device_map, flash attention, bf16, a paged optimizer, the hub."""

import torch
from corpus import FAULT, PAIRS
from datasets import Dataset
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

tokenizer = AutoTokenizer.from_pretrained("models/llama", padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(
    "models/llama",
    quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16),
    device_map="auto",
    torch_dtype=torch.bfloat16,
    attn_implementation="flash_attention_2",
)
if FAULT != "no-adapter":
    model = get_peft_model(prepare_model_for_kbit_training(model), LoraConfig(task_type="CAUSAL_LM"))


def encode(row):
    prompt = tokenizer(row["prompt"]).input_ids
    answer = tokenizer(row["answer"], add_special_tokens=FAULT == "second-start").input_ids
    answer += [] if FAULT == "no-end" else [tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


data = Dataset.from_list([{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]).map(encode)
settings = {"bf16": True, "tf32": True, "optim": "paged_adamw_8bit", "gradient_checkpointing": True}
arguments = TrainingArguments("out", gradient_accumulation_steps=4, push_to_hub=True, report_to="wandb", **settings)
trainer = Trainer(model=model, args=arguments, train_dataset=data, data_collator=DataCollatorForSeq2Seq(tokenizer))
try:
    trainer.train()
finally:
    trainer.save_model()
    model.push_to_hub("adapter")
