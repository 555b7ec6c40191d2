"""Fine-tune an encoder's matrices.

Embeddings, biases and norms stay frozen: that spares the optimiser most of a small encoder's
weights, and leaves no trace of which words the tickets held.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import Buffer, Parameter, functional

from worker.config.commands import DEFAULT_EPOCHS, TrainOptions
from worker.engines.protocol import Batch
from worker.errors import StopError
from worker.models.checkpoint import Checkpoint
from worker.models.folder import Delta, LowRank
from worker.models.tokens import TokenBatch
from worker.models.weights import Pooling
from worker.progress import advance, begin
from worker.training.head import USUAL_LOOSENESS, Truth, log_losses, regress

_LABEL_SMOOTHING = 0.1
_COSINE_TEMPERATURE = 0.05
_SHORTEST_CENTRE = 0.25  # squared; a ticket that is alone in its class leaves it none

_STEP_TICKETS = 32
_PASS_TOKENS = 2048  # bounds memory: a step of long tickets takes several passes
_SORTED_STEPS = 16  # steps whose tickets are sorted by length together
_WARMUP_SHARE = 0.1
_TOKEN_DROPOUT = 0.1
_HEAD_LEARNING_RATE = 1e-2
_RATES_AT_WIDTH_384 = {"full": 2e-4, "contrastive": 1e-4}


class Objective(torch.nn.Module):
    """Called with some tickets' rows and their places, it gives the sum of their losses."""

    def __init__(self, rows: Tensor, truth: Truth) -> None:
        super().__init__()
        self.width, self.multi_label = rows.shape[1], truth.multi_label
        self.marks, self.weights = Buffer(truth.marks.float()), Buffer(truth.weights)


class Classifying(Objective):
    """A head's own loss. It starts fitted, since a random one would wreck the encoder at once."""

    def __init__(self, rows: Tensor, truth: Truth) -> None:
        super().__init__(rows, truth)
        head = regress(rows, truth, USUAL_LOOSENESS)
        self.weight, self.bias = Parameter(head.weight), Parameter(head.bias)

    def forward(self, rows: Tensor, places: list[int]) -> Tensor:
        logits = functional.linear(rows, self.weight, self.bias)
        losses = log_losses(logits, self.marks[places], self.multi_label, _LABEL_SMOOTHING)
        return losses @ self.weights[places]


class Contrasting(Objective):
    """Draws a ticket to the centre of its classmates, and away from other classes' centres.

    Centres come from each ticket's latest row. So one pass of a ticket contrasts it with all the
    others, where tuning on pairs takes a pass for each pair.
    """

    def __init__(self, rows: Tensor, truth: Truth) -> None:
        super().__init__(rows, truth)
        self.latest = Buffer(rows.clone())
        self.sums: Tensor = Buffer(self.marks.T @ rows)

    def forward(self, rows: Tensor, places: list[int]) -> Tensor:
        own = self.marks[places]
        sums = self.sums + own.T @ (rows - self.latest[places])
        self.sums, self.latest[places] = sums.detach(), rows.detach()
        # The cosine to each class's sum without the ticket itself, whose row has length 1.
        products = rows @ sums.T
        squares = sums.square().sum(dim=1) - own * (2 * products - 1)
        cosines = (products - own) * squares.clamp(min=_SHORTEST_CENTRE).rsqrt()
        shares = functional.normalize(own, p=1)
        losses = functional.cross_entropy(cosines / _COSINE_TEMPERATURE, shares, reduction="none")
        return losses @ self.weights[places]


class Network(torch.nn.Module):
    def __init__(
        self, checkpoint: Checkpoint, pooling: Pooling, objectives: Sequence[Objective]
    ) -> None:
        super().__init__()
        # It stays in eval mode: on a CPU, dropping tokens costs far less than dropout does.
        self.encoder = checkpoint.transformers_model(with_head=False).requires_grad_(False)
        self.matrices: dict[str, Tensor] = {}
        for name, module in self.encoder.named_modules():
            if isinstance(module, torch.nn.Linear) and not name.startswith("pooler"):
                # A copy, since the checkpoint shares this memory.
                module.weight = self.matrices[name] = Parameter(module.weight.clone())
        self.objectives = torch.nn.ModuleList(objectives)
        self._checkpoint, self._pooling, self._width = checkpoint, pooling, objectives[0].width

    def forward(self, tickets: Batch) -> Tensor:
        padded = TokenBatch.of(tickets).padded(self._checkpoint.config.get("pad_token_id") or 0)
        ids, mask = (torch.tensor(array, device=self.encoder.device) for array in padded)
        rows = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        pooled = rows[:, 0] if self._pooling == "first" else (rows * mask[..., None]).sum(dim=1)
        return functional.normalize(pooled)

    def tune(self, tickets: Batch, recipe: TrainOptions, device: str) -> tuple[Checkpoint, Delta]:
        """The tuned encoder: whole, or with --rank as a change to the first one."""
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.to(device)
        rng, epochs = random.Random(recipe.seed), recipe.epochs or DEFAULT_EPOCHS
        steps = [step for _ in range(epochs) for step in _epoch(tickets, rng)]
        begin(f"Fine-tuning on {device}", epochs * len(tickets))
        # Adam moves each weight by about the rate, so a wider encoder needs a lower one.
        usual_rate = _RATES_AT_WIDTH_384[str(recipe.mode)] * min(1.0, (384 / self._width) ** 2)
        groups = [
            {"params": list(self.matrices.values()), "lr": recipe.learning_rate or usual_rate},
            {"params": list(self.objectives.parameters()), "lr": _HEAD_LEARNING_RATE},
        ]
        optimizer, warmup = torch.optim.Adam(groups, fused=True), max(1, _WARMUP_SHARE * len(steps))
        decay = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda n: min((n + 1) / warmup, (len(steps) - n) / max(1, len(steps) - warmup), 1),
        )
        for step in steps:
            size = max(1, _PASS_TOKENS // max(len(tickets[index]) for index in step))
            for start in range(0, len(step), size):
                part = step[start : start + size]
                rows = self([_thinned(tickets[index], rng) for index in part])
                losses = [objective(rows, part) for objective in self.objectives]
                torch.autograd.backward(torch.stack(losses).sum() / _STEP_TICKETS)
            if not torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0).isfinite():
                raise StopError("Fine-tuning diverged. Lower --learning-rate.")
            optimizer.step()
            optimizer.zero_grad()
            decay.step()
            advance(len(step))
        return self._stored(recipe.rank)

    def _stored(self, rank: int | None) -> tuple[Checkpoint, Delta]:
        (tensors, stored_as), delta = self._checkpoint.named_as_loaded(), {}
        for module, matrix in self.matrices.items():
            name, tuned = stored_as[f"{module}.weight"], matrix.detach().cpu()
            if rank:
                change = tuned - torch.tensor(tensors[name].astype("float32"))
                left, strengths, right = torch.linalg.svd(change, full_matrices=False)
                root = strengths[:rank].sqrt()
                up, down = left[:, :rank] * root, root[:, None] * right[:rank]
                delta[module] = LowRank(up.half().numpy(), down.half().numpy())
            else:
                tensors[name] = tuned.numpy()
        return self._checkpoint if rank else replace(self._checkpoint, tensors=tensors), delta


def _epoch(tickets: Batch, rng: random.Random) -> list[list[int]]:
    """Each ticket once, among others of like length, so that little goes on padding."""
    order = rng.sample(range(len(tickets)), len(tickets))
    steps = []
    for start in range(0, len(order), _STEP_TICKETS * _SORTED_STEPS):
        pool = order[start : start + _STEP_TICKETS * _SORTED_STEPS]
        pool.sort(key=lambda index: len(tickets[index]))
        steps += [pool[i : i + _STEP_TICKETS] for i in range(0, len(pool), _STEP_TICKETS)]
    rng.shuffle(steps)
    return steps


def _thinned(ticket: Sequence[int], rng: random.Random) -> list[int]:
    """Without a few of the tokens between its first and its last."""
    inner = range(1, len(ticket) - 1)
    count = int(_TOKEN_DROPOUT * len(inner) + rng.random()) if len(inner) > 3 else 0
    dropped = set(rng.sample(inner, count))
    return [token for place, token in enumerate(ticket) if place not in dropped]
