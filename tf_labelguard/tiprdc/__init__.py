"""Feature extractors that hide a private attribute (Li, Duan, Yang, Chen and Yang 2020)."""

from tf_labelguard.tiprdc import baselines
from tf_labelguard.tiprdc._architectures import Networks, for_images, for_tables, for_text
from tf_labelguard.tiprdc._judge import judge, judge_release
from tf_labelguard.tiprdc._model import TIPRDC, Recipe
from tf_labelguard.tiprdc._noise import derive_seeds, new_seeds, seeds_as_text
from tf_labelguard.tiprdc._release import Release
from tf_labelguard.tiprdc._train import NotPublished, Published, train
from tf_labelguard.tiprdc._transport import Transport

__all__ = [
    "TIPRDC",
    "Networks",
    "NotPublished",
    "Published",
    "Recipe",
    "Release",
    "Transport",
    "baselines",
    "derive_seeds",
    "for_images",
    "for_tables",
    "for_text",
    "judge",
    "judge_release",
    "new_seeds",
    "seeds_as_text",
    "train",
]
