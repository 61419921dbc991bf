"""What a guard guarantees, in a form to hand to a reviewer."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from tf_labelguard.privacy._cost import Cost, worst_bounds

_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class PrivacyStatement:
    """What a guard guarantees so far, and on which assumptions. It prints as a few plain lines.

    Attributes:
        mechanism: What stands between the labels and the partner.
        unit: What is protected.
        epsilon: The total for the most exposed example or user, or None without a proof.
        delta: The delta of (epsilon, delta)-differential privacy. It is 0 for randomised response.
        sum_kl: The total sumKL of pooled labels, or of sumKL noise.
        max_auc: No attack does better on labels that the features cannot predict. It is 1 without a proof.
        max_tpr_at_1pct_fpr: The largest share of positives that an attack finds with 1% false positives.
        positive_rate: The share of positive labels, if it is known.
        tensors: Each tensor that crossed the cut, with its shape.
        inputs: The inputs that shaped the gradient.
        public: The outputs whose labels are not protected, since the partner has them.
        examples_by_look: How many examples have been reported at each look.
        assumptions: What the figures rest on.

    Example:
        statement = lg.MaxNormAlignment().privacy_statement()
        assert statement.epsilon is None  # A noise guard has no proof.
        print(statement)
    """

    mechanism: str
    unit: str = "the label of one example"
    epsilon: float | None = None
    delta: float = 0.0
    sum_kl: float | None = None
    max_auc: float = 1.0
    max_tpr_at_1pct_fpr: float = 1.0
    positive_rate: float | None = None
    tensors: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    public: tuple[str, ...] = ()
    examples_by_look: tuple[int, ...] = ()
    assumptions: tuple[str, ...] = ()

    def with_cost(self, *costs: Cost) -> "PrivacyStatement":
        """This statement, with the bounds that hold for labels of all these costs."""
        sum_kl = max((cost.sum_kl for cost in costs), default=0.0)
        return replace(self, sum_kl=sum_kl or None, **worst_bounds(costs)._asdict())

    @property
    def positive_if_reported(self) -> float | None:
        """How likely a row is to be positive, at most, when all its reports say so."""
        if self.epsilon is None or self.positive_rate is None or self.delta:
            return None
        rate = self.positive_rate
        return rate / (rate + (1 - rate) * math.exp(-min(self.epsilon, 700)))

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, as results and model cards hold it."""
        fields = {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(self).items()}
        return {"format": _FORMAT, **fields, "positive_if_reported": self.positive_if_reported}

    def __str__(self) -> str:
        lines = [f"Mechanism: {self.mechanism}.", f"Unit: {self.unit}.", *self._guarantee()]
        for heading, names in (
            ("Crossed the cut", self.tensors),
            ("Inputs that shaped the gradient", self.inputs),
            ("Not protected, as public", self.public),
        ):
            if names:
                lines.append(f"{heading}: {', '.join(n if n.isprintable() else ascii(n) for n in names)}.")
        return "\n".join([*lines, "Assumptions:", *(f"- {text}" for text in self.assumptions)])

    def _guarantee(self) -> list[str]:
        if self.epsilon is None and self.sum_kl is not None:
            return [
                f"sumKL spent: {self.sum_kl:.4g}. The published bound on an attack for that total is AUC "
                f"{self.max_auc:.3f}. There is no proof."
            ]
        if self.epsilon is None:
            return ["Guarantee: there is no proof, and no bound on what an attack can read."]
        spent = f"Epsilon spent: {self.epsilon:.4g}" + (f", at delta {self.delta:g}" if self.delta else "")
        lines = [
            spent + (f"; sumKL {self.sum_kl:.4g}." if self.sum_kl else "."),
            f"No attack exceeds AUC {self.max_auc:.3f}, or finds over {self.max_tpr_at_1pct_fpr:.1%} of "
            "positives at 1% false positives, beyond what the features predict.",
        ]
        if (chance := self.positive_if_reported) is not None:
            lines.append(
                f"At a positive rate of {self.positive_rate:.2%}, a row reported positive is one with a "
                f"chance of at most {chance:.2%}."
            )
        if len(self.examples_by_look) > 1:
            counts = ", ".join(f"{count:,}" for count in self.examples_by_look)
            lines.append(f"Examples at each look: {counts}. An example pays only for its own looks.")
        return lines
