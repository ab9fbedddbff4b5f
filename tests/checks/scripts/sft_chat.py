"""TRL's SFTTrainer on conversations of several turns, or on prompts and completions."""

from corpus import FAULT, PAIRS
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

tokenizer = AutoTokenizer.from_pretrained("models/llama")
tokenizer.add_special_tokens({"pad_token": "<pad>"})
tokenizer.chat_template = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
)
turns = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}] for prompt, answer in PAIRS]
rows = [{"messages": first + second} for first, second in zip(turns[::2], turns[1::2], strict=True)]
if FAULT == "rendered":
    rows = [{"text": tokenizer.apply_chat_template(row["messages"], tokenize=False).strip()} for row in rows]
settings = {"bogus_length": 128} if FAULT == "old-argument" else {}
if FAULT in ("wrapped", "marked"):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
    settings = {"packing": True, "max_length": 96, "packing_strategy": "wrapped" if FAULT == "wrapped" else "bfd"}
trainer = SFTTrainer(
    "models/llama",
    args=SFTConfig("out", **settings),
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer,
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
)
trainer.train()
