"""Tiny models and tokenizers that need no download: a byte-level Llama, a SentencePiece-style T5, a WordPiece BERT."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

VOCABULARY_SIZE = 384
CORPUS = (
    "the a of and is are in to what which how many city river state capital question answer summary select from "
    "where count good bad card money please my you it was not"
)
WORDS = CORPUS.split()


def tokenizer(kind):
    backend, settings = {"llama": _byte_level, "t5": _unigram, "bert": _word_piece}[kind]()
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def model(kind, seed=0, **overrides):
    """Random weights, dropout off."""
    torch.manual_seed(seed)
    size = {"vocab_size": VOCABULARY_SIZE, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    size |= {"num_attention_heads": 4, "max_position_embeddings": 512}
    if kind == "llama":
        settings = size | {"num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | overrides))
    if kind == "bert":
        settings = size | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return transformers.BertForMaskedLM(transformers.BertConfig(**settings | overrides))
    settings = {"vocab_size": VOCABULARY_SIZE, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    settings |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**settings | overrides))


def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 8,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([CORPUS], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 0)]
    )
    return backend, {"bos_token": "<s>", "eos_token": "</s>"}


def _unigram():
    letters = string.ascii_letters + string.digits + ".,:;?!'()*=-_"  # like T5's, it lacks < { }
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -3.0)]
    pieces += [(f"▁{word}", -2.0) for word in WORDS] + [(letter, -5.0) for letter in letters]
    backend = Tokenizer(models.Unigram(pieces, unk_id=2))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", 1)]
    )
    return backend, {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}


def _word_piece():
    special = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    letters = string.ascii_lowercase + string.digits
    pieces = dict.fromkeys([*special.values(), *WORDS, *letters, *string.punctuation, *(f"##{c}" for c in letters)])
    backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return backend, special | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
