"""The corpus that ships with the package."""

import numpy as np
from tokenizers import Tokenizer

from benchmarks.common import read_corpus
from tests.support.models import MINILM
from worker.config.settings import MessageSettings, ModelSettings
from worker.files.samples import CORPUS
from worker.runtime.profile import sample_texts


def test_its_texts_are_distinct_and_as_long_as_real_tickets():
    texts = read_corpus(CORPUS)
    tokenizer = Tokenizer.from_pretrained(MINILM)
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    lengths = [len(ticket) for ticket in tokenizer.encode_batch(texts)]
    assert len(set(texts)) == len(texts) == 3000
    found = [np.mean(lengths), *np.percentile(lengths, [10, 50, 90])]
    np.testing.assert_allclose(found, [82, 10, 31, 258], rtol=0.02)


def test_tune_reads_every_ticket_of_it_by_default():
    assert len(sample_texts(None, MessageSettings(), ModelSettings().cleaning())) == 3000
