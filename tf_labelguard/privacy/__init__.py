"""Keys, the account of what each has spent, and the statement of what that guarantees.

docs/label-dp.md has the proof that these modules carry out.
"""

from tf_labelguard.privacy._opening import start_account
from tf_labelguard.privacy._statement import PrivacyStatement

__all__ = ["PrivacyStatement", "start_account"]
