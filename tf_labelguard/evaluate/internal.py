"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.evaluate._compare import (
    check_limits,
    choose_guards,
    giveaways_of,
    parse_guards,
    plan,
    run_comparison,
    source_name,
    users_model,
)
from tf_labelguard.evaluate._comparison import Comparison
from tf_labelguard.evaluate._data import task_for_inputs, with_roles
from tf_labelguard.evaluate._one_logit import require_one_logit
from tf_labelguard.evaluate._results import Run, Settings, Trial, Utility

__all__ = [
    "Comparison",
    "Run",
    "Settings",
    "Trial",
    "Utility",
    "check_limits",
    "choose_guards",
    "giveaways_of",
    "parse_guards",
    "plan",
    "require_one_logit",
    "run_comparison",
    "source_name",
    "task_for_inputs",
    "users_model",
    "with_roles",
]
