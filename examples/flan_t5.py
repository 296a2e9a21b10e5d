"""Scores a summary with flan-t5-small in fp16. T5 clamps its overflows, so the loss is finite, but wrong.

--fp32 gives the right loss, and --fix applies the fix.py that `nanhound bisect -o fix.json` wrote in this folder.
"""

import runpy
import sys

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

NAME = "google/flan-t5-small"


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = T5ForConditionalGeneration.from_pretrained(NAME).to(device)
    if "--fp32" not in sys.argv:
        model.half()
    if "--fix" in sys.argv:
        runpy.run_path("fix.py")["apply"](model)

    batch = AutoTokenizer.from_pretrained(NAME)(
        "summarize: The tower is 324 metres tall, about the same height as an 81-storey building, "
        "and the tallest structure in Paris. Its base is square.",
        text_target="The tower is the tallest in Paris.",
        return_tensors="pt",
    )
    with torch.no_grad():
        print(f"loss {model(**batch.to(device)).loss.item():.4f}")


if __name__ == "__main__":
    main()
