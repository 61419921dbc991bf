"""The two sides of a real split: over the network with `serve` and `connect`, or in your own transport."""

from tf_labelguard._base._tls import Tls
from tf_labelguard.parties._run_active import serve
from tf_labelguard.parties._run_passive import connect
from tf_labelguard.parties._scoring import score
from tf_labelguard.split._active_party import ActiveParty
from tf_labelguard.split._passive_party import PassiveParty

__all__ = ["ActiveParty", "PassiveParty", "Tls", "connect", "score", "serve"]
