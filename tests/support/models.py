"""Checkpoints for the tests of models and engines."""

import string

import numpy as np
import pytest

from worker.models.scores import FIRST_HEAD, NamedHead, Scoring
from worker.models.tokens import TokenBatch

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
TINY_LABELS = ("red", "green", "blue", "grey")
TINY_WINDOW = 96
_SYMBOLS = string.ascii_lowercase + string.digits + string.punctuation
TINY_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_SYMBOLS]
TINY_TOKENS += [f"##{symbol}" for symbol in _SYMBOLS]


def write_tiny(folder, model_type="bert", seed=0, head=True, **options):
    """A random two-layer checkpoint that spells words letter by letter."""
    import torch

    from worker.models.checkpoint import quiet_transformers

    library = quiet_transformers()
    shape = {
        "vocab_size": len(TINY_TOKENS),
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 128,
        "max_position_embeddings": TINY_WINDOW,
        "initializer_range": 0.1,
        "id2label": dict(enumerate(TINY_LABELS)),
    }
    config = library.AutoConfig.for_model(model_type, **shape | options)
    torch.manual_seed(seed)
    kind = library.AutoModelForSequenceClassification if head else library.AutoModel
    kind.from_config(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate(TINY_TOKENS)}
    library.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def random_tickets(count, longest=TINY_WINDOW, seed=0):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, longest - 1, count)
    return TokenBatch.of([[2, *random.integers(5, len(TINY_TOKENS), n), 3] for n in lengths])


def one_by_one(run, tickets, *arguments):
    return np.concatenate([run(tickets.take([n]), *arguments) for n in range(len(tickets))])


def load(model=None, **settings):
    from worker.config.settings import ModelSettings
    from worker.engines.load import load_classifier

    return load_classifier(
        ModelSettings(model and str(model), **{"device": "cpu", "threads": 1} | settings)
    )


def read(model, **settings):
    from worker.config.settings import ModelSettings
    from worker.models.model import open_model

    return open_model(ModelSettings(str(model), **settings))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Not to be changed."""
    return write_tiny(tmp_path_factory.mktemp("tiny-bert"))


def one_head(classes, temperature=1.0, multi_label=False):
    labels = tuple(map(str, range(classes)))
    return Scoring((NamedHead(FIRST_HEAD, labels, temperature, multi_label),))
