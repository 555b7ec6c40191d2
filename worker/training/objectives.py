"""What fine-tuning lowers, for one head.

`rows` are the tickets' embeddings before tuning, `classes` is as `regress` takes it, and `known`
marks the tickets that have an answer. The others count for nothing.
"""

import torch
from torch import Tensor
from torch.nn import Buffer, Parameter, functional

from worker.training.head import USUAL_LOOSENESS, log_losses, regress, ticket_weights

_LABEL_SMOOTHING = 0.1
_COSINE_TEMPERATURE = 0.05
_SHORTEST_CENTRE = 0.25  # squared; a ticket that is alone in its class leaves it none


class Objective(torch.nn.Module):
    """Called with some tickets' rows and their places, it gives the sum of their losses."""

    def __init__(self, rows: Tensor, classes: Tensor, known: Tensor) -> None:
        super().__init__()
        self.classes = Buffer(classes)
        self.weights = Buffer(torch.zeros(len(known)))
        self.weights[known] = ticket_weights(classes[known])


class Classifying(Objective):
    """A head's own loss. It starts fitted, since a random one would wreck the encoder at once."""

    def __init__(self, rows: Tensor, classes: Tensor, known: Tensor) -> None:
        super().__init__(rows, classes, known)
        layer = regress(rows[known], classes[known], USUAL_LOOSENESS)
        self.weight, self.bias = Parameter(layer.weight), Parameter(layer.bias)

    def forward(self, rows: Tensor, places: list[int]) -> Tensor:
        logits = functional.linear(rows, self.weight, self.bias)
        return log_losses(logits, self.classes[places], _LABEL_SMOOTHING) @ self.weights[places]


class Contrasting(Objective):
    """Draws a ticket to the centre of its classmates, and away from other classes' centres.

    Centres come from each ticket's latest row. So one pass of a ticket contrasts it with all the
    others, where tuning on pairs takes a pass for each pair.
    """

    def __init__(self, rows: Tensor, classes: Tensor, known: Tensor) -> None:
        super().__init__(rows, classes, known)
        members = classes if classes.ndim > 1 else functional.one_hot(classes).float()
        self.members = Buffer(members * known[:, None])
        self.latest = Buffer(rows.clone())
        self.sums: Tensor = Buffer(self.members.T @ rows)

    def forward(self, rows: Tensor, places: list[int]) -> Tensor:
        own = self.members[places]
        sums = self.sums + own.T @ (rows - self.latest[places])
        self.sums, self.latest[places] = sums.detach(), rows.detach()
        # The cosine to each class's sum without the ticket itself, whose row has length 1.
        products = rows @ sums.T
        squares = sums.square().sum(dim=1) - own * (2 * products - 1)
        cosines = (products - own) * squares.clamp(min=_SHORTEST_CENTRE).rsqrt()
        shares = functional.normalize(own, p=1)
        losses = functional.cross_entropy(cosines / _COSINE_TEMPERATURE, shares, reduction="none")
        return losses @ self.weights[places]
