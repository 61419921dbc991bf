"""The model that the commands train unless they are given another, and generated data to try it on."""

from tf_labelguard.reference._table_model import WideAndDeep
from tf_labelguard.reference._wide_and_deep import Recipe, Side, build_head, build_partner, head_features
from tf_labelguard.tabular import click_log

__all__ = ["Recipe", "Side", "WideAndDeep", "build_head", "build_partner", "click_log", "head_features"]
