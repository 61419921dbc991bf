"""The model that the commands train unless they are given another, and generated data to try it on."""

from tf_labelguard.reference._wide_and_deep import Recipe, Side, build_head, build_partner, head_features
from tf_labelguard.tabular import click_log

__all__ = ["Recipe", "Side", "build_head", "build_partner", "click_log", "head_features"]
