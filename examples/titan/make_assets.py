"""Write a stand-in tokenizer and a small random corpus, so that torchtitan 0.1.0 starts offline.

torchtitan sizes the model's vocabulary from the tokenizer: 128,000 entries plus its 256 special
tokens give Llama 3's.
"""

import argparse
import base64
import itertools
import json
import random
import string
from pathlib import Path


def main():
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--out", type=Path, default=Path("assets"))
    ap.add_argument("--vocab", type=int, default=128000)
    ap.add_argument(
        "--documents", type=int, default=2048, help="at least one per data-parallel rank"
    )
    args = ap.parse_args()

    (args.out / "data").mkdir(parents=True, exist_ok=True)
    letters = string.ascii_lowercase.encode()
    merges = (
        bytes(word) for n in itertools.count(2) for word in itertools.product(letters, repeat=n)
    )
    entries = itertools.islice(
        itertools.chain((bytes([b]) for b in range(256)), merges), args.vocab
    )
    with (args.out / "tokenizer.model").open("w") as f:
        for index, entry in enumerate(entries):
            f.write(f"{base64.b64encode(entry).decode()} {index}\n")

    rng = random.Random(0)
    with (args.out / "data" / "train.jsonl").open("w") as f:
        for _ in range(args.documents):
            words = (
                "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9)))
                for _ in range(200)
            )
            f.write(json.dumps({"text": " ".join(words)}) + "\n")


if __name__ == "__main__":
    main()
