"""A checkpoint and a corpus made from a seed, for a machine with no network."""

from pathlib import Path

import numpy as np
import torch

from worker.models.checkpoint import quiet_transformers

_WORDS = [f"w{number}" for number in range(30_000)]
_LETTERS = [prefix + chr(code) for prefix in ("", "##") for code in range(33, 127)]


def write_random_model(folder: Path, **shape: int) -> Path:
    """DistilBERT's shape, unless `shape` overrides keys of its config."""
    library = quiet_transformers()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *_WORDS]
    torch.manual_seed(0)
    config = library.DistilBertConfig(vocab_size=len(tokens), **shape)
    library.DistilBertForSequenceClassification(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    library.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def random_corpus(count: int) -> list[str]:
    """Lengths as skewed as real tickets': about 30 tokens at the median, and 80 on average."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(30), 1.55, count).clip(3, 600).astype(int)
    return [" ".join(_WORDS[i] for i in random.integers(len(_WORDS), size=n)) for n in lengths]
