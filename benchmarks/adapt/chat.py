"""Compares the replies of an instruct model and of its adaptation to short requests, and writes them to chat.csv.

Usage: python benchmarks/adapt/chat.py SOURCE ADAPTED
The requests in requests.csv are model-written, and none is trained on. Some name a text that a right reply holds.
Each reply is also scored by its repeated triples of tokens, and by its loss under a larger model of the same family.
Greedy replies change with the slightest cause. So the source is also asked with a line break after each request.
"""

import csv
import re
import sys
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from lengthgen.adaptation.chats import replies_to
from lengthgen.pretrained.loading import load_pretrained
from lengthgen.probe.loading import end_tokens
from lengthgen.report.kit.tables import write_csv
from lengthgen.stats import mean_interval

HERE = Path(__file__).parent
JUDGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
BUDGET = 96
MEASURES = ("right", "ends", "repeated", "judged_loss")


def rows_of(name, label, requests, judge):
    model, tokenizer = load_pretrained(name, "cpu", "fp32", trust_code=False)
    ends = end_tokens(model, tokenizer)
    turns = [[{"role": "user", "content": request}] for request, _ in requests]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    replies = replies_to(model, prompts, ends, BUDGET)
    for (request, answer), prompt, reply in zip(requests, prompts, replies, strict=True):
        text = tokenizer.decode(reply, skip_special_tokens=True)
        right = int(re.search(rf"\b({answer})\b", text, re.IGNORECASE) is not None) if answer else ""
        logits = judge(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
        loss = round(float(cross_entropy(logits, torch.tensor(reply))), 3)
        triples = list(zip(reply, reply[1:], reply[2:], strict=False))
        repeated = round((len(triples) - len(set(triples))) / len(reply), 3)
        yield [label, request, right, int(reply[-1] in ends), repeated, loss, text]


def main(source, adapted):
    requests = list(csv.reader((HERE / "requests.csv").read_text("utf-8").splitlines()))[1:]
    judge, _ = load_pretrained(JUDGE, "cpu", "fp32", trust_code=False)
    before = list(rows_of(source, "source", requests, judge))
    control = list(rows_of(source, "control", [(f"{request}\n", answer) for request, answer in requests], judge))
    after = list(rows_of(adapted, "adapted", requests, judge))
    write_csv(HERE / "chat.csv", ("model", "request", *MEASURES, "reply"), before + control + after)
    compare(before, control)
    compare(before, after)


def compare(before, after):
    print(after[0][0])
    for column, measure in enumerate(MEASURES, 2):
        pairs = [(old[column], new[column]) for old, new in zip(before, after, strict=True) if old[column] != ""]
        means = torch.tensor(pairs).float().mean(0).tolist()
        change = mean_interval([new - old for old, new in pairs])
        print(f"{measure}, of {len(pairs)}: {means[0]:.3f} to {means[1]:.3f}, {change.low:+.3f} to {change.high:+.3f}")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main(*sys.argv[1:])
