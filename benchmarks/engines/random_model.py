"""A checkpoint made from a seed, for a machine with no network."""

import re
from collections import Counter
from pathlib import Path

import torch

from worker.models.checkpoint import quiet_transformers

_WORDS = 30_000
_LETTERS = [prefix + chr(code) for prefix in ("", "##") for code in range(33, 127)]


def write_random_model(folder: Path, texts: list[str], **shape: int) -> Path:
    """DistilBERT's shape, unless `shape` overrides keys of its config. It knows `texts`' words."""
    library = quiet_transformers()
    counts = Counter(re.findall(r"[a-z0-9]{2,}", " ".join(texts).lower()))
    words = [word for word, _ in counts.most_common(_WORDS)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *words]
    torch.manual_seed(0)
    config = library.DistilBertConfig(vocab_size=len(tokens), **shape)
    library.DistilBertForSequenceClassification(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    library.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder
