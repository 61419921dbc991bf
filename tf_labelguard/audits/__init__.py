"""What a model or its traffic gives away. Importing this does not import TensorFlow."""

from tf_labelguard.audits._membership import audit_membership
from tf_labelguard.audits._property import audit_embedding_rows, audit_property
from tf_labelguard.audits._recommender import audit_recommender
from tf_labelguard.audits._result import Audit, Finding

__all__ = [
    "Audit",
    "Finding",
    "audit_embedding_rows",
    "audit_membership",
    "audit_property",
    "audit_recommender",
]
