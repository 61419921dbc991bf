"""What other packages of the library use of this one. These names are not public, and may change."""

from tf_labelguard.audits._gradients import GradientAudit, audit_gradients
from tf_labelguard.audits._property import halves
from tf_labelguard.audits._report import text_tables

__all__ = ["GradientAudit", "audit_gradients", "halves", "text_tables"]
