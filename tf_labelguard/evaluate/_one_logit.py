from tf_labelguard.evaluate._halves import require_one_logit

__all__ = ["require_one_logit"]
