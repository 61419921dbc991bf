"""How an extractor is trained."""

from dataclasses import dataclass

from tf_labelguard._base import _checks


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a `TIPRDC` extractor is trained. The default is a noisy bottleneck.

    Args:
        noise: If above 0, features are squashed by tanh and get Gaussian noise of this deviation, in
            training and in the release.
        information: How kept information is measured: by a critic that gives a "reconstruction" of the
            input, or by the "jensen-shannon" estimate.
        adversary_steps: The adversary's updates for each of the extractor's.
        pretrain_steps: At first the extractor helps the adversary, for this many steps.
        learning_rate: Of the three networks' optimizers.
        decay_steps: If given, the learning rates fall to 1% over this many steps.
    """

    noise: float = 0.3
    information: str = "reconstruction"
    adversary_steps: int = 3
    pretrain_steps: int = 0
    learning_rate: float = 4e-3
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        _checks.number("noise", self.noise, zero=True)
        _checks.choice("information", self.information, ("reconstruction", "jensen-shannon"))
        _checks.count("adversary_steps", self.adversary_steps)
        _checks.count("pretrain_steps", self.pretrain_steps, least=0)
        _checks.number("learning_rate", self.learning_rate)
        _checks.count("decay_steps", 1 if self.decay_steps is None else self.decay_steps)

    @classmethod
    def for_tables(cls, *, decay_steps: int = 3000) -> "Recipe":
        """The noisy bottleneck as `labelguard extractor` trains it, tuned against `judge_release`."""
        return cls(noise=0.4, learning_rate=1e-2, decay_steps=decay_steps)

    @classmethod
    def paper(cls, *, pretrain_steps: int = 100) -> "Recipe":
        """The paper's Algorithm 1. It fools its own adversary, but hides little from a new one."""
        options = {"adversary_steps": 1, "pretrain_steps": pretrain_steps}
        return cls(noise=0, information="jensen-shannon", learning_rate=1e-3, **options)
