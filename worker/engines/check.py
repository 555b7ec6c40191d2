"""The checks that an engine passes on its device before it sees a ticket."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from worker.engines.protocol import CheckError, Engine, run_strictly
from worker.models.scores import Logits, Scoring
from worker.models.tokenizing import TicketTokenizer
from worker.models.tokens import TokenBatch

INDEPENDENCE_TOLERANCE = 0.001
# How far batch-mates may move a score, and a logit, since a confident score hides a fault.
_EXACT = INDEPENDENCE_TOLERANCE, 0.05
# A GPU orders its sums by the batch's shape. These are about three times what another order moves
# a score by, and less than one token that leaks between tickets does. See docs/engines.md.
_ROUNDED_FP16, _ROUNDED_BF16 = (0.004, 0.05), (0.05, 0.25)
PROBE_TEXTS = (
    "I was charged twice for my subscription this month. Please refund one of the payments.",
    "Thanks, great service!",
    "Awful, nothing works!",  # as long as the last one, since engines group equal lengths
    "ok",
    "The parcel came on Tuesday. The box was fine, but the lamp (order 58213) flickers, and I "
    "can't sign in to print a return label. Is there a brighter model, and who do I speak to?",
)
FIXED_TICKETS = len(PROBE_TEXTS) + 1
# Tolerances hold for ordinary tickets. A correct engine's very worst ones are the unsure ones.
_UNSURE_TOLERANCES = 2
_UNSURE_TICKETS = 3
SEED_TEXTS = (
    "It's fine I guess, not quite what the photos showed.",
    "Late again, but the driver was kind and the food was still warm.",
    "The refund for my return has not reached my card.",
    "I love the new app, thank you so much!",
    "Terrible service, I want to speak to a manager.",
    "I can't log in since I changed my email address.",
    "Does it come in blue, and when would it arrive?",
    "The screen goes black whenever I open the settings.",
)
_MOST_JOINS = 40
_ENOUGH_DOUBT = 0.2  # a score between 0.28 and 0.72


class _Tried(NamedTuple):
    doubt: float  # how far its scores move for a small change in a logit: from 0 to 0.25
    label: int
    text: str


def probe_tickets(tokenizer: TicketTokenizer, unsure: Sequence[str] = ()) -> TokenBatch:
    """A few fixed tickets, then the unsure ones. One fills the token limit or passes 1,000 tokens.

    A whole window of 8,192 would take a CPU minutes at each start.
    """
    story = " ".join(PROBE_TEXTS) + " "
    texts = [*PROBE_TEXTS[:2], story * (min(tokenizer.max_tokens, 512) // 40 + 1), *PROBE_TEXTS[2:]]
    return tokenizer.tokenize([*texts, *unsure])[0]


def unsure_texts(engine: Engine, tokenizer: TicketTokenizer, scoring: Scoring) -> list[str]:
    """Texts whose first head this engine is unsure of, since a sure score hides an error.

    No fixed text is a close call for every model, so these are searched for: halves of texts that
    get different labels are joined, and the least sure results are joined again.
    """
    columns, first_head = scoring.spans[0]
    rng = random.Random(0)
    tried: list[_Tried] = []

    def consider(text: str) -> None:
        if all(text != known.text for known in tried):
            logits = run_strictly(engine, tokenizer.tokenize([text])[0], scoring.width)
            scores = first_head(logits[:, columns])
            tried.append(_Tried(np.max(scores * (1 - scores)), int(scores.argmax()), text))
            tried.sort(reverse=True)

    for text in SEED_TEXTS:
        consider(text)
    for _ in range(_MOST_JOINS):
        if tried[_UNSURE_TICKETS - 1].doubt >= _ENOUGH_DOUBT:
            break
        one = rng.choice(tried[:_UNSURE_TICKETS])
        rivals = [known for known in tried if known.label != one.label] or tried
        other = rng.choice(rivals[:_UNSURE_TICKETS])
        start, end = (known.text.split() for known in rng.sample([one, other], 2))
        share = rng.uniform(0.2, 0.8)
        consider(" ".join(start[: round(share * len(start))] + end[round(share * len(end)) :]))
    return [known.text for known in tried[:_UNSURE_TICKETS]]


def check_engine(
    engine: Engine, tickets: TokenBatch, scoring: Scoring, reference: Logits | None
) -> None:
    """Hold the engine to itself, alone against batched, and to the reference if there is one.

    The reference may answer for the fixed tickets only.
    """
    run = partial(run_strictly, engine, classes=scoring.width)
    traits, on_gpu = engine.traits, engine.traits.device.startswith("cuda")
    singles = [tickets.take([index]) for index in range(len(tickets))]
    alone = np.concatenate(list(map(run, singles)))
    if traits.batches_itself:
        with ThreadPoolExecutor(traits.concurrency) as pool:
            parts = list(pool.map(run, singles))
    else:
        # A GPU picks its kernels by the batch's size, so there every size is tried.
        tokens = len(tickets) * int(tickets.lengths.max()) if traits.pads else len(tickets.ids)
        most = max(1, min(traits.max_batch_size // len(tickets), traits.max_batch_tokens // tokens))
        copies = range(1, most + 1) if on_gpu else [most]
        parts = [run(TokenBatch.of(tickets.rows() * n)) for n in copies]
    together = np.concatenate(parts)
    expected = np.resize(alone, together.shape)
    change = np.abs(scoring(together) - scoring(expected)).max()
    logit_change = np.abs(scoring.scaled(together - expected)).max()
    rounded = _ROUNDED_BF16 if engine.name.endswith("bf16") else _ROUNDED_FP16
    most_change, most_logit_change = rounded if on_gpu or engine.name.endswith("fp16") else _EXACT
    if change > most_change or logit_change > most_logit_change:
        raise CheckError(
            f"batch-mates changed a ticket's score by {change:.4f} and its logits by "
            f"{logit_change:.3f}"
        )
    if reference is None:
        return
    errors = np.abs(scoring(alone[: len(reference)]) - scoring(reference)).max(axis=1)
    for index, error in enumerate(errors):
        allowed = engine.tolerance * (1 if index < FIXED_TICKETS else _UNSURE_TOLERANCES)
        if error > allowed:
            raise CheckError(
                f"a score is {error:.4f} from the reference engine's, and {allowed} is allowed"
            )
