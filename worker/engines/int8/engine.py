"""The int8 engine, its choice of kernel, and the near-ties that it runs again in 16 bits."""

import logging
import math
import os
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from worker.engines.int8.encoder import Floats, NativeEncoder, kernels
from worker.engines.protocol import PACKED_ON_CPU, EngineUnavailableError
from worker.models.first_stage import FirstStage
from worker.models.scores import Logits, Scoring
from worker.models.tokens import TokenBatch
from worker.models.weights import Weights

# The margins, in typical errors. Routes and review follow the first head. In the others, a margin
# of 1 mends four in five changed labels, and scores fewer than half as many tickets again.
_FIRST_HEAD_ERRORS, _OTHER_HEAD_ERRORS = 2.5, 1.0
# A fine-tuned model is sure of most tickets, and its rare near-ties carry about three times its
# typical error. Being rare, they cost little to rescore with room to spare.
_LEAST_ERROR_IN_TYPICAL_LEADS = 0.028


class NearTies:
    """A ticket is rescored if it is near another label in any head, or near a limit for review."""

    def __init__(self, rough: Logits, precise: Logits, scoring: Scoring) -> None:
        """From the samples' logits in 8 and in 16 bits."""
        self._scoring = scoring
        self.leads = [
            (_OTHER_HEAD_ERRORS if number else _FIRST_HEAD_ERRORS)
            * _typical_error(rough[:, columns], precise[:, columns], head.multi_label)
            for number, (columns, head) in enumerate(scoring.spans)
        ]
        errors = self._past_review_limits(rough) - self._past_review_limits(precise)
        self._review_margins = _FIRST_HEAD_ERRORS * np.sqrt(np.square(errors).mean(axis=0))

    def among(self, logits: Logits) -> NDArray[np.bool_]:
        close = np.zeros(len(logits), np.bool_)
        for (columns, head), limit in zip(self._scoring.spans, self.leads, strict=True):
            close |= leads(logits[:, columns], head.multi_label) < limit
        close |= (np.abs(self._past_review_limits(logits)) < self._review_margins).any(axis=1)
        return close

    def _past_review_limits(self, logits: Logits) -> Logits:
        """[tickets, limits]: how far each is over the limit of familiarity, and the threshold."""
        scoring = self._scoring
        distances = logits[:, -1:] if scoring.marks_unfamiliar else logits[:, :0]
        if not 0 < (threshold := scoring.review_threshold) < 1:
            return distances
        # In log odds, 8 bits err by about as much at any confidence.
        columns, first = scoring.spans[0]
        ranked = np.sort(logits[:, columns], axis=1) / first.temperature
        odds = ranked[:, -1]
        if not first.multi_label and ranked.shape[1] > 1:
            odds = odds - np.logaddexp.reduce(ranked[:, :-1], axis=1)
        return np.column_stack([distances, odds - math.log(threshold / (1 - threshold))])


def leads(logits: Logits, multi_label: bool) -> Floats:
    """For each ticket, the smallest change in its logits that would change its labels."""
    ranked = np.sort(logits, axis=1)
    lead: Floats = np.full(len(logits), np.inf, np.float32)
    if logits.shape[1] > 1:
        lead = ranked[:, -1] - ranked[:, -2]
    return np.minimum(lead, np.abs(logits).min(axis=1)) if multi_label else lead


def _typical_error(rough: Logits, precise: Logits, multi_label: bool) -> float:
    """Of a lead. Logits have no common scale: a head may be ten times as steep as another."""
    errors = rough.astype(np.float64) - precise
    if multi_label or errors.shape[1] == 1:
        variance = 2 * np.square(errors).mean()
    else:
        # Only differences between a ticket's logits matter to a softmax.
        variance = 2 * errors.var(axis=1, ddof=1).mean()
    typical_lead = np.median(leads(precise, multi_label))
    return float(np.float32(max(np.sqrt(variance), _LEAST_ERROR_IN_TYPICAL_LEADS * typical_lead)))


_CHECKED_TOKENS = 100  # several tiles in each direction
_X86 = ("avx2", "avx_vnni", "avx512_vnni", "amx")
# torch's and oneDNN's caps on x86 instruction sets. A value that is not listed caps nothing.
_ONEDNN_CAPS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("sse41", "avx"), ()),
    **dict.fromkeys(("avx2", "avx512_core"), ("avx2",)),
    **dict.fromkeys(("avx2_vnni", "avx2_vnni_2"), _X86[:2]),
    **dict.fromkeys(("avx512_core_vnni", "avx512_core_bf16"), ("avx2", "avx512_vnni")),
    **dict.fromkeys(("avx512_core_fp16", "avx10_1_512"), _X86[:3]),
}
_CAPS: dict[str, dict[str, tuple[str, ...]]] = {
    "ONEDNN_MAX_CPU_ISA": _ONEDNN_CAPS,
    "DNNL_MAX_CPU_ISA": _ONEDNN_CAPS,
    "ATEN_CPU_CAPABILITY": {"default": (), "avx2": ("avx2",)},
}

log = logging.getLogger(__name__)


class Int8Engine:
    name = "packed-int8"
    tolerance = 0.1

    def __init__(
        self,
        weights: Weights,
        samples: TokenBatch,
        threads: int,
        scoring: Scoring | None = None,
        first_stage: FirstStage | None = None,
    ) -> None:
        """`samples` are its tokens for `SAMPLE_TEXTS`. With no `scoring`, nothing is a near-tie."""
        self.wide = self.narrow = NativeEncoder(weights)
        self.traits = replace(PACKED_ON_CPU, concurrency=threads)  # a call holds no GIL
        self._first_stage = first_stage
        # The order of adding varies with the CPU. From fp64, rounding to fp32 hides that.
        self._head = weights.head.in_fp64()
        usable = usable_kernels()
        for self.kernel in reversed(usable):
            moments = self.wide.new_moments()
            precise = self.wide.pooled(samples, self.kernel, moments)
            # In ModernBERT a few tokens turn huge, and 8 bits change which. That moves one
            # ticket in forty past the tolerance, with no near-tie to show it.
            if not weights.encoder.pre_norm:
                self.narrow = NativeEncoder(weights, moments)
            if self.kernel == usable[0] or self._agrees_with(usable[0], samples):
                break
            log.warning("The int8 engine's %s kernel failed its check.", self.kernel)
        log.debug("Using the %s kernel.", self.kernel)
        self.near_ties = None
        if scoring:
            rough = self.run_in(self.narrow, samples)
            self.near_ties = NearTies(rough, self._logits(precise), scoring)

    def run(self, batch: TokenBatch) -> Logits:
        logits = self.run_in(self.narrow, batch)
        if self.near_ties and self.narrow is not self.wide:
            final = self._first_stage.joined(batch, logits) if self._first_stage else logits
            if (close := np.flatnonzero(self.near_ties.among(final))).size:
                logits[close] = self.run_in(self.wide, batch.take(close))
        return logits

    def run_in(self, encoder: NativeEncoder, batch: TokenBatch) -> Logits:
        """One precision alone: `narrow` or `wide`."""
        return self._logits(encoder.pooled(batch, self.kernel))

    def _logits(self, pooled: Floats) -> Logits:
        return self._head(pooled.astype(np.float64)).astype(np.float32)

    def _agrees_with(self, plainest: str, samples: TokenBatch) -> bool:
        few = samples.take([0, int(np.abs(samples.lengths - _CHECKED_TOKENS).argmin())])
        return all(
            np.array_equal(encoder.pooled(few, self.kernel), encoder.pooled(few, plainest))
            for encoder in (self.narrow, self.wide)
        )


def usable_kernels() -> list[str]:
    """Slowest first."""
    usable = kernels()
    for variable, caps in _CAPS.items():
        allowed = caps.get(os.environ.get(variable, "").lower(), _X86)
        usable = [kernel for kernel in usable if kernel in allowed or kernel not in _X86]
        if not usable:
            raise EngineUnavailableError(f"it needs AVX2, which {variable} rules out")
    return usable
