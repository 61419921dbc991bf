"""The result that the inference audits share."""

from dataclasses import asdict, dataclass, field
from typing import Any

from tf_labelguard.audits._finding import Finding, Rows

_FORMAT = 1


@dataclass(frozen=True)
class Audit:
    """The result of an audit. Its headline figures are those of the strongest attack.

    Attributes:
        kind: "property", "membership" or "recommender".
        attacks: Each attack's `Finding`.
        remedy: What to do if there is a leak.
        tables: Further measurements by title, such as the effect of each defence.
    """

    kind: str
    attacks: dict[str, Finding]
    remedy: str
    tables: dict[str, Rows] = field(default_factory=dict)

    @property
    def strongest(self) -> str:
        """The name of the attack with the highest AUC."""
        return max(self.attacks, key=lambda name: self.attacks[name].auc)

    @property
    def auc(self) -> float:
        """The strongest attack's AUC."""
        return self.attacks[self.strongest].auc

    @property
    def interval(self) -> tuple[float, float]:
        """The confidence interval of that AUC."""
        return self.attacks[self.strongest].interval

    @property
    def advice(self) -> str:
        """One sentence on what was found, and what to do."""
        low, high = self.interval
        found = f"The strongest attack, {self.strongest}, reads AUC {self.auc:.3f} ({low:.3f} to {high:.3f})"
        if all(finding.interval[0] <= 0.5 for finding in self.attacks.values()):
            return f"{found}, which is within chance: audit again when the model or its data change."
        return f"{found}: {self.remedy}"

    def document(self) -> dict[str, Any]:
        """The JSON form."""
        attacks = {name: asdict(finding) for name, finding in self.attacks.items()}
        headline = {name: value for name, value in attacks[self.strongest].items() if name != "roc"}
        about = {"format": _FORMAT, "audit": self.kind, "attack": self.strongest, "advice": self.advice}
        return {**about, **headline, "attacks": attacks, "tables": self.tables}

    def html(self) -> str:
        """One page that needs no other file."""
        from tf_labelguard.audits._report import render

        return render(self, self.attacks, self.tables)
