"""The model that the commands train unless they are given another, and generated data to try it on."""

from tf_labelguard.evaluate._wide_and_deep import Recipe, WideAndDeep
from tf_labelguard.tabular import click_log

__all__ = ["Recipe", "WideAndDeep", "click_log"]
