"""Time the transformers pipeline for `embedded_model.py`. Reads a JSON job, and prints one result per batch size."""

import json
import sys
import time
from importlib import import_module


def main() -> None:
    job = json.load(sys.stdin)
    pipeline = import_module("transformers").pipeline(
        "zero-shot-classification", model=job["model"], revision=job["revision"], dtype="float32", device="cpu"
    )
    texts = job["texts"]
    options = {"candidate_labels": job["sentences"], "hypothesis_template": "{}", "multi_label": True}
    pipeline(texts[:4], **options)
    results = []
    for batch_size in job["batch_sizes"]:
        start_time = time.perf_counter()
        lengths = [len(token_ids) for token_ids in pipeline.tokenizer(texts)["input_ids"]]
        sorted_indexes = sorted(range(len(texts)), key=lengths.__getitem__)
        outputs = pipeline([texts[index] for index in sorted_indexes], batch_size=batch_size, **options)
        output_by_index = dict(zip(sorted_indexes, outputs, strict=True))
        probabilities = [output_by_index[index]["scores"][0] for index in range(len(texts))]
        results.append({"probabilities": probabilities, "seconds": time.perf_counter() - start_time})
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main()
