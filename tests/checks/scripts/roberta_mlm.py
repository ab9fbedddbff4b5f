"""Masked language modelling on RoBERTa, whose positions start after the pad id."""

from corpus import FAULT, REVIEWS
from transformers import (
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    RobertaConfig,
    RobertaForMaskedLM,
    Trainer,
    TrainingArguments,
)

tokenizer = AutoTokenizer.from_pretrained("models/bert")
sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
config = RobertaConfig(vocab_size=len(tokenizer), pad_token_id=0, max_position_embeddings=33, **sizes)
limit = 33 if FAULT == "off-by-one" else 32
texts = [f"{text} " * (1 + i % 5) for i, text in enumerate(REVIEWS)]
rows = [tokenizer(text, truncation=True, max_length=limit, return_special_tokens_mask=True) for text in texts]
arguments = TrainingArguments("out", remove_unused_columns=False)
collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15)
Trainer(RobertaForMaskedLM(config), arguments, collator, rows[:40], rows[40:]).train()
