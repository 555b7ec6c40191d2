"""Made-up embeddings that stand for the tickets that a model was trained on, which are gone."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from worker.models.weights import Familiarity, HeadLayer

_COUNT = 2000
_NEIGHBOURS = 5
# How far each lies from its centre: towards another centre, and as real tickets differ.
_TOWARDS_NEIGHBOUR, _SCATTER = 0.7, 0.85


class StandIns(NamedTuple):
    rows: Tensor
    is_clear: Tensor  # of the part of the space that corrections give to new classes


def make_stand_ins(
    layer: HeadLayer, known: Familiarity | None, real: Tensor, of_new_classes: Tensor
) -> StandIns:
    """`real` holds some tickets' rows, as `layer` takes them, for their scale and scatter."""
    length, real = real.norm(dim=1).mean(), normalize(real)
    origin, centres = (known.origin, known.centres) if known else _from_weights(layer, real, length)
    dice = torch.Generator().manual_seed(0)
    count = max(_COUNT, 2 * len(centres))

    def draw(limit: int) -> Tensor:
        return torch.randint(limit, (count,), generator=dice)

    own = torch.arange(count) % len(centres)
    nearest = (centres @ centres.T).topk(min(_NEIGHBOURS + 1, len(centres))).indices
    neighbours = centres[nearest[own, -1 - draw(max(1, nearest.shape[1] - 1))]]
    scatter = normalize(real[draw(len(real))] - real[draw(len(real))])
    directions = normalize(centres[own] + _TOWARDS_NEIGHBOUR * neighbours + _SCATTER * scatter)
    radius = (1 - origin.square().sum()).clamp(min=1e-6).sqrt()
    taken = ((normalize(of_new_classes) - origin) @ centres.T).argmax(dim=1)
    return StandIns(normalize(origin + radius * directions) * length, ~torch.isin(own, taken))


def _from_weights(layer: HeadLayer, real: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """A class's weights point from the middle of the tickets towards its own."""
    if len(layer.bias) == 1:
        return real.mean(dim=0), normalize(torch.cat([layer.weight, -layer.weight]))
    directions = layer.weight - layer.weight.mean(dim=0)
    # These tickets may be of a few classes, so their mean is moved to where no class is favoured.
    mean = real.mean(dim=0)
    logits = layer.weight @ mean + layer.bias / length
    shift = torch.linalg.pinv(directions, rtol=1e-2) @ (logits - logits.mean())
    return mean - shift, normalize(directions)
