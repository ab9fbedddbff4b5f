"""The formulas of the losses over several examples, on the plain model and one example at a time."""

import random

import torch
import transformers
from torch.nn.functional import cosine_similarity, logsigmoid

from support import oracle, tiny, training

BETA = 0.3


def _words(rng, most):
    return " ".join(rng.choices(tiny.WORDS, k=rng.randint(2, most)))


def pairs(count=7):
    rng = random.Random(0)
    return [
        {"prompt": f"{_words(rng, 12)} {i}?", "chosen": f" {_words(rng, 9)}", "rejected": f" {_words(rng, 9)}"}
        for i in range(count)
    ]


def thumbs(count=7):
    return [
        {"prompt": row["prompt"], "completion": row["chosen"], "label": i % 3 > 0} for i, row in enumerate(pairs(count))
    ]


def preference_rows(loss):
    return thumbs() if loss == "kto" else pairs()


def matches(count=7):
    """With a repeated query, a repeated positive, and a hard negative that is another row's positive."""
    rng = random.Random(0)
    rows = [{"query": _words(rng, 6), "positive": _words(rng, 20), "negative": _words(rng, 9)} for _ in range(count)]
    rows[1]["query"], rows[3]["positive"], rows[4]["negative"] = (
        rows[0]["query"],
        rows[2]["positive"],
        rows[5]["positive"],
    )
    return rows


def ids_of(prompt, answer):
    tokenizer = tiny.tokenizer("llama")
    return tokenizer.encode(prompt), [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]


def _log_probs(model, prompt, answer):
    """Of every token but the first, and how many of those are the answer's."""
    start, end = ids_of(prompt, answer)
    ids = torch.tensor(start + end)
    return model(ids[None]).logits[0, :-1].double().log_softmax(-1).gather(1, ids[1:, None])[:, 0], len(end)


def preference_loss(loss, policy, reference, rows):
    def answer(model, prompt, text):
        every, length = _log_probs(model, prompt, text)
        return every[-length:]

    def reward(prompt, text):
        return answer(policy, prompt, text) - answer(reference, prompt, text).detach()

    if loss == "kto":
        others = [reward(row["prompt"], rows[i - 1]["completion"]).sum() for i, row in enumerate(rows)]
        usual = torch.stack(others).mean().detach()
        assert usual > 0, "the clamp would hide a wrong one"
        signed = [
            (reward(row["prompt"], row["completion"]).sum() - usual) * (1 if row["label"] else -1) for row in rows
        ]
        return (1 - (BETA * torch.stack(signed)).sigmoid()).mean()
    terms = []
    for row in rows:
        sides = [(row["prompt"], row[side]) for side in ("chosen", "rejected")]
        c, j = (answer(policy, *side).mean() if loss in ("simpo", "orpo") else reward(*side) for side in sides)
        if loss == "dpo":
            terms.append(-logsigmoid(BETA * (c.sum() - j.sum())))
        elif loss == "ipo":
            terms.append((c.mean() - j.mean() - 1 / (2 * BETA)) ** 2)
        elif loss == "simpo":
            terms.append(-logsigmoid(BETA * (c - j) - 0.5))
        else:
            terms.append(-BETA * logsigmoid((c.exp() / (1 - c.exp()) * (1 - j.exp()) / j.exp()).log()))
    whole = [_log_probs(policy, row["prompt"], row["chosen"])[0] for row in rows if loss == "orpo"]
    return torch.stack(terms).mean() - (torch.cat(whole).mean() if whole else 0)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def save_reference(folder):
    """Worse than the policy at every answer, and by a different amount at each."""
    model = tiny.model("llama", seed=1)
    model.lm_head.weight.data *= 4
    model.save_pretrained(folder)
    tiny.tokenizer("llama").save_pretrained(folder)
    return str(folder)


def preference_update(loss, base, reference, rows=None):
    policy = training._load(base, "llama").model
    value = preference_loss(loss, policy, load(reference), rows or preference_rows(loss))
    value.backward()
    return -training.RATE * oracle.gradient(policy), float(value.detach())


def preference_options(loss, reference):
    named = {} if loss in ("simpo", "orpo") else {"reference": reference}
    return training.ONE_STEP | {"loss": loss, "beta": BETA, "batch_size": 7} | named


def encoder_vector(folder):
    model = transformers.AutoModel.from_pretrained(folder, add_pooling_layer=False)
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def embedding_update(base, rows):
    model, tokenizer = transformers.AutoModel.from_pretrained(base, add_pooling_layer=False), tiny.tokenizer("bert")

    def vector(text):
        return model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].double().mean(0)

    texts, terms = [row[side] for side in ("positive", "negative") for row in rows], []
    vectors = [vector(text) for text in texts]
    for i, row in enumerate(rows):
        right = {other["positive"] for other in rows if other["query"] == row["query"]}
        rivals = [vectors[i], *(v for text, v in zip(texts, vectors, strict=True) if text not in right)]
        terms.append(-(20 * cosine_similarity(vector(row["query"])[None], torch.stack(rivals))).log_softmax(0)[0])
    torch.stack(terms).mean().backward()
    return -training.RATE * oracle.gradient(model)
