"""Fit a built-in model: first without some sources, to calibrate it on them, and then on all."""

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from examples.builtin import corpus
from examples.builtin.corpus import Example
from examples.builtin.forms import Form, Tokens, Wrapper, restyled, wrappers
from examples.builtin.network import Input, Network, Output
from worker.config.settings import FOR_NEW_MODELS
from worker.messages.names import FieldPath
from worker.messages.text import TextReader
from worker.models.checkpoint import Checkpoint, open_checkpoint
from worker.models.folder import BUILTIN_FOLDER, Manifest, write_folder
from worker.models.scores import NamedHead
from worker.models.weights import Familiarity, HeadLayer, Pooling
from worker.training.familiarity import fit_familiarity

CATEGORIES = (
    *("account", "billing", "complaint", "compliment", "escalation"),
    *("other", "product_info", "returns", "shipping", "technical"),
)
HEADS = {"sentiment": ("negative", "neutral", "positive"), "urgency": ("low", "normal", "high")}
CLASSES = (CATEGORIES, *HEADS.values())
MAX_TOKENS, TAIL_SHARE, RANK = 512, 0.75, 32
STEP_TICKETS = 32
ENCODER_RATE, HEAD_RATE, WARMUP_SHARE = 1.6e-3, 4e-3, 0.06
TOKEN_DROPOUT = 0.06
HEAD_WEIGHTS = (1.0, 0.4, 0.3)
BEST_LABEL_SHARE = 0.4  # of the loss; the rest is content with any label that fits
ATTENTION_WEIGHT = 0.3
SHORT_TOKENS = 100  # only such tickets are wrapped
CENTRE_TICKETS = 4000


class Stage(NamedTuple):
    epochs: int
    pace: float  # of the learning rates
    sampled: dict[str, int]  # tickets an epoch from the large sources; the others are used whole
    wrapped: float  # tickets in a story, a mail and so on, for each plain one
    recall: float  # the weight of keeping the pretrained embedding
    least_background: int = 24  # tokens


class Recipe(NamedTuple):
    name: str
    encoder: str
    pooling: Pooling  # the encoder's own
    languages: tuple[str, ...]
    written: tuple[str, ...]
    left_out: tuple[str, ...]  # of the first stage
    stages: tuple[Stage, ...]
    right_of_passed: float  # on the sources left out, at the review threshold
    last_share: float = 1  # of the last stage's change to the weights, how much is kept


_WRITTEN = ("train", "social", "chat", "desks", "untidy")
_LEFT_OUT = ("telecom", "insurance", "it-desk", "amazon-questions", "software-desk")
_SAMPLED = {
    **{"off-topic": 1300, "assistant": 500, "reviews": 800, "cfpb": 350, "banking77": 1700},
    **{"amazon-questions": 800, "seamonkey-bugs": 200, "software-desk": 200, "train": 3200},
}
# Fewer, lest English drown the other languages.
_THINNED = _SAMPLED | {
    **{"off-topic": 900, "assistant": 300, "cfpb": 250, "banking77": 1200, "chats": 800},
    **{"airline": 1100, "rail": 1100, "telecom": 1300, "insurance": 500, "it-desk": 700},
    **{"amazon-questions": 600, "seamonkey-bugs": 120, "software-desk": 120, "vscode-bugs": 200},
    **{"train": 2400, "social": 1400, "chat": 900, "asap": 80},
}
_MORE_OFF_TOPIC = {"off-topic": 2000, "train": 4000}
RECIPES = {
    "builtin": Recipe(
        "support-tickets",
        "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        "mean",
        ("en",),
        _WRITTEN,
        _LEFT_OUT,
        (
            Stage(2, 1, _SAMPLED, wrapped=0.16, recall=1),
            Stage(3, 0.7, _SAMPLED, wrapped=0.16, recall=1),
            Stage(1, 0.4, _SAMPLED | _MORE_OFF_TOPIC, wrapped=0.16, recall=1),
        ),
        right_of_passed=0.92,
    ),
    "builtin-multilingual": Recipe(
        "support-tickets-multilingual",
        "ibm-granite/granite-embedding-107m-multilingual@d6cffd338414d6a1c1f5decfad5fec62eebc90d5",
        "first",
        ("ar", "de", "en", "es", "fr", "it", "ja", "ko", "nl", "pt", "zh"),
        (*_WRITTEN, "languages", "desks-languages"),
        (*_LEFT_OUT, "vscode-bugs", "asap"),
        (
            Stage(1, 1, _THINNED, wrapped=0.2, recall=2),
            Stage(2, 0.8, _THINNED, wrapped=0.25, recall=2),
            # This encoder is slow to learn to look past a story.
            Stage(1, 1, _THINNED | _MORE_OFF_TOPIC, wrapped=0.42, recall=1.5, least_background=90),
        ),
        right_of_passed=0.94,  # or too many off-topic questions pass
        last_share=0.5,
    ),
}


class Reader:
    """Text to tokens as the worker will do it, without the two control tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.tokenizer(MAX_TOKENS, TAIL_SHARE)
        self._cleaner = TextReader([FieldPath("text")], FOR_NEW_MODELS)
        self._first, self._last = self._tokenizer.tokenize([""])[0].tolist()[0]

    def tokens(self, texts: Sequence[str]) -> list[Tokens]:
        return [ids[1:-1] for ids in self._tokenizer.tokenize(texts)[0].tolist()]

    def plain(self, examples: list[Example]) -> list[Form]:
        tokens = self.tokens(self._cleaner.read([{"text": e.text} for e in examples]).cleaned)
        return [Form(e, [], ids, []) for e, ids in zip(examples, tokens, strict=True)]

    def input(self, form: Form, rng: random.Random | None = None) -> Input:
        """With `rng`, a short background may stand for a long one, by a jump in the positions."""
        inner = form.before + form.request + form.after
        tokens = [self._first, *inner[: MAX_TOKENS - 2], self._last]
        positions = torch.arange(len(tokens))
        if rng and len(form.before) > 20 and rng.random() < 0.6:
            room = MAX_TOKENS - len(tokens)
            positions[rng.randint(10, len(form.before)) :] += min(room, rng.randint(0, 2 * room))
        return Input(tokens, positions)


def epoch(plain: list[Form], stage: Stage, wrapper: Wrapper, rng: random.Random) -> list[Form]:
    sources = defaultdict(list)
    for form in plain:
        sources[form.example.source].append(form)
    forms = [
        form
        for source, own in sources.items()
        for form in rng.sample(own, min(len(own), stage.sampled.get(source, len(own))))
    ]
    short = [form for form in forms if len(form.request) < SHORT_TOKENS]
    alike = defaultdict(list)
    for form in short:
        alike[form.example.language, form.example.categories].append(form)
    no_topic = {"other", "complaint", "compliment", "escalation"}
    problems = [form for form in short if no_topic.isdisjoint(form.example.categories)]
    for _ in range(round(stage.wrapped * len(forms))):
        form, problem = rng.choice(short), rng.choice(problems)
        feedback = alike[problem.example.language, (rng.choice(["complaint", "compliment"]),)]
        if (draw := rng.random()) < 0.4:
            forms.append(wrapper.after_background(form))
        elif draw < 0.48:
            forms.append(wrapper.amid_background(form))
        elif draw < 0.64:
            forms.append(wrapper.in_mail(form))
        elif draw < 0.72:
            forms.append(wrapper.tagged(form))
        elif draw < 0.8:
            forms += wrapper.with_threat(problem)
        elif draw < 0.88:
            others = alike[form.example.language, form.example.categories]
            forms.append(wrapper.rambling(form, others))
        elif feedback:
            forms.append(wrapper.with_feedback(problem, rng.choice(feedback)))

    def thinned(tokens: Tokens) -> Tokens:
        return [t for t in tokens if len(tokens) < 6 or rng.random() > TOKEN_DROPOUT]

    rng.shuffle(forms)
    return [Form(form.example, *map(thinned, form[1:4]), form.pretrained) for form in forms]


def batches(forms: list[Form]) -> Iterator[list[Form]]:
    return (forms[start : start + STEP_TICKETS] for start in range(0, len(forms), STEP_TICKETS))


def fitting(forms: list[Form]) -> list[Tensor]:
    """For each head, [tickets, classes]: 2 for the best label, 1 for another that fits."""
    marks = [torch.zeros(len(forms), len(classes)) for classes in CLASSES]
    for row, (example, *_) in enumerate(forms):
        answers = (example.categories, [example.sentiment], [example.urgency])
        for mark, classes, labels in zip(marks, CLASSES, answers, strict=True):
            for place, label in enumerate(filter(None, labels)):
                mark[row, classes.index(label)] = 1 if place else 2
    return marks


def by_head(logits: Tensor) -> tuple[Tensor, ...]:
    return logits.split(list(map(len, CLASSES)), dim=1)


def loss_of(network: Network, forms: list[Form], output: Output, recall: float) -> Tensor:
    loss = torch.zeros(())
    logits = by_head(network.head(output.embeddings))
    for weight, part, marks in zip(HEAD_WEIGHTS, logits, fitting(forms), strict=True):
        known = marks.any(dim=1)
        scores, marks = part[known].log_softmax(dim=1), marks[known]
        any_fit = scores.masked_fill(marks == 0, -torch.inf).logsumexp(dim=1).sum()
        loss = loss - weight * any_fit.lerp(scores[marks == 2].sum(), BEST_LABEL_SHARE)
    # Labels alone would wear away what the encoder knows of other trades and languages.
    rows = [row for row, form in enumerate(forms) if form.pretrained is not None]
    wanted = torch.stack([forms[row].pretrained for row in rows])
    similarity = functional.cosine_similarity(network.recall(output.embeddings[rows]), wanted)
    loss = loss + recall * (1 - similarity).sum()
    # Tell the first token where the request is: labels alone take far longer to teach that.
    for form, attention in zip(forms, output.attention, strict=False):
        if form.before or form.after:
            start = 1 + len(form.before)
            share = attention[:, start : start + len(form.request)].sum(dim=1)
            loss = loss - ATTENTION_WEIGHT * (share + 1e-4).log().mean()
    return loss / STEP_TICKETS


def train(
    network: Network, reader: Reader, forms: list[Form], stage: Stage, rng: random.Random
) -> None:
    groups = [
        {"params": network.layers.parameters(), "lr": stage.pace * ENCODER_RATE},
        {"params": network.recall.parameters(), "lr": stage.pace * ENCODER_RATE},
        {"params": network.head.parameters(), "lr": stage.pace * HEAD_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1, fused=True)
    steps = -(-len(forms) // STEP_TICKETS)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (WARMUP_SHARE * steps), 1 - step / steps)
    )
    losses = []
    for batch in batches(forms):
        output = network([reader.input(form, rng) for form in batch])
        loss = loss_of(network, batch, output, stage.recall)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if len(losses) % 100 == 0:
            mean, minutes = sum(losses[-100:]) / 100, time.process_time() / 60
            print(f"step {len(losses)} of {steps}: loss {mean:.3f}, {minutes:.1f} min", flush=True)


@torch.no_grad()
def embed(
    network: Network, reader: Reader, forms: list[Form], pooling: Pooling = "first"
) -> Tensor:
    outputs = (network(list(map(reader.input, batch)), pooling) for batch in batches(forms))
    return torch.cat([output.embeddings for output in outputs])


def with_pretrained(
    network: Network, reader: Reader, forms: list[Form], pooling: Pooling
) -> list[Form]:
    """Less each language's mean, so that what is recalled is the meaning alone."""
    short = [form for form in forms if len(form.request) < SHORT_TOKENS]
    rows = functional.normalize(embed(network, reader, short, pooling))
    for language in {form.example.language for form in short}:
        own = torch.tensor([form.example.language == language for form in short])
        rows[own] -= rows[own].mean(dim=0)
    long = [form for form in forms if len(form.request) >= SHORT_TOKENS]
    return [form._replace(pretrained=row) for form, row in zip(short, rows, strict=True)] + long


def tune(network: Network, reader: Reader, plain: list[Form], stage: Stage) -> None:
    rng = random.Random(len(plain))
    wrapper = Wrapper(
        reader.tokens, wrappers(held_out=False), MAX_TOKENS - 2, stage.least_background, rng
    )
    forms = [form for _ in range(stage.epochs) for form in epoch(plain, stage, wrapper, rng)]
    print(f"{len(forms):,} tickets, {sum(len(reader.input(f).tokens) for f in forms):,} tokens")
    train(network, reader, forms, stage, rng)


def is_right(logits: Tensor, marks: Tensor) -> Tensor:
    return marks.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0] > 0


def temperature_of(logits: Tensor, marks: Tensor) -> float:
    """The one at which confidence best predicts that the label is one that fits."""
    right = is_right(logits, marks).float()

    def loss(temperature: float) -> float:
        confidence = (logits / temperature).softmax(dim=1).amax(dim=1).clamp(max=1 - 1e-6)
        return float(functional.binary_cross_entropy(confidence, right))

    # From 1: a desk whose tickets are nearly all neutral is no ground for being surer elsewhere.
    return round(min(torch.logspace(0, 0.7, 71).tolist(), key=loss), 3)


@torch.no_grad()
def calibrate(
    network: Network, reader: Reader, sources: dict[str, list[Form]], right_of_passed: float
) -> tuple[list[float], float, dict[str, float]]:
    """Each head's temperature, the review threshold, and the accuracy on each source."""
    forms = [form for own in sources.values() for form in own]
    logits, marks = by_head(network.head(embed(network, reader, forms))), fitting(forms)
    temperatures = list(map(temperature_of, logits, marks))
    right = is_right(logits[0], marks[0]).float()
    confidence = (logits[0] / temperatures[0]).softmax(dim=1).amax(dim=1)
    steps = (step / 20 for step in range(10, 20))
    threshold = next((t for t in steps if right[confidence >= t].mean() >= right_of_passed), 0.95)
    parts = zip(sources, right.split(list(map(len, sources.values()))), strict=True)
    return temperatures, threshold, {name: round(float(part.mean()), 3) for name, part in parts}


@torch.no_grad()
def centres(network: Network, reader: Reader, plain: list[Form]) -> Familiarity | None:
    """`other` gets none: on a desk's real traffic, that label is more often wrong than right."""
    support = [form for form in plain if form.example.categories[0] != "other"]
    seen = [form for form in support if not is_unseen(form)]
    forms = [*filter(is_unseen, support), *random.Random(0).sample(seen, CENTRE_TICKETS)]
    rows = embed(network, reader, forms)
    classes = fitting(forms)[0].argmax(dim=1)
    # A few tickets that it takes for `other` would put a centre among the off-topic ones.
    right = by_head(network.head(rows))[0].argmax(dim=1) == classes
    unseen = torch.tensor(list(map(is_unseen, forms)))
    return fit_familiarity(rows[right], classes[right], unseen[right])


def is_unseen(form: Form) -> bool:
    """These few are never fitted on, and tell how far from the centres a new ticket may lie."""
    return corpus.is_held_out(form.example.text, one_in=32)


def read_forms(reader: Reader, recipe: Recipe, data: Path) -> list[Form]:
    examples = corpus.public(data)
    examples += [e for name in recipe.written for e in corpus.written(name)]
    if recipe.languages != ("en",):
        examples += corpus.public_in_other_languages(data)
    return reader.plain(list(map(restyled, corpus.without_test_texts(examples, data))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=RECIPES)
    parser.add_argument(
        "--stages", type=Path, default=Path("build"), help="a stage saved here is not fitted again"
    )
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    recipe = RECIPES[args.model]
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    args.stages.mkdir(parents=True, exist_ok=True)

    checkpoint = open_checkpoint(recipe.encoder)
    reader = Reader(checkpoint)
    network = Network(checkpoint.encoder(), sum(map(len, CLASSES)), RANK)
    plain = read_forms(reader, recipe, args.data)
    seen = [form for form in plain if not is_unseen(form)]
    files = [args.stages / f"{args.model}-{n + 1}.pt" for n in range(len(recipe.stages))]
    if not all(map(Path.exists, files)):
        seen = with_pretrained(network, reader, seen, recipe.pooling)

    def fit_stage(stage: Stage, saved: Path, forms: list[Form]) -> None:
        if not saved.exists():
            tune(network, reader, forms, stage)
            torch.save(network.state_dict(), saved)
        network.load_state_dict(torch.load(saved))

    first, *later = zip(recipe.stages, files, strict=True)
    fit_stage(*first, [form for form in seen if form.example.source not in recipe.left_out])
    # Label files are in the order of their hashes, so the first rows are a fair sample.
    left_out = {s: [f for f in plain if f.example.source == s][:300] for s in recipe.left_out}
    temperatures, threshold, accuracy = calibrate(network, reader, left_out, recipe.right_of_passed)
    print(f"Left out: {accuracy}. Temperatures {temperatures}, review under {threshold}.")
    for stage, saved in later:
        fit_stage(stage, saved, seen)
    before, after = map(torch.load, files[-2:])
    network.load_state_dict({k: before[k].lerp(after[k], recipe.last_share) for k in after})

    manifest = Manifest(
        recipe.name,
        CATEGORIES,
        recipe.encoder,
        MAX_TOKENS,
        TAIL_SHARE,
        pooling="first",
        temperature=temperatures[0],
        cleaning=FOR_NEW_MODELS,
        notes={"rank": RANK, "left_out_of_first_stage": accuracy, "notice": corpus.NOTICE},
        languages=recipe.languages,
        heads=tuple(map(NamedHead, HEADS, HEADS.values(), temperatures[1:])),
        min_confidence=threshold,
    )
    head = HeadLayer(network.head.weight.numpy(force=True), network.head.bias.numpy(force=True))
    out = args.out or BUILTIN_FOLDER.with_name(args.model)
    familiarity = centres(network, reader, plain)
    write_folder(out, manifest, [head], delta=network.delta(), familiarity=familiarity)


if __name__ == "__main__":
    main()
