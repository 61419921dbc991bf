"""The sides of a real split: over the network with `serve` and `connect`, or in your own transport."""

from tf_labelguard._base._tls import Tls
from tf_labelguard.parties._connect import connect
from tf_labelguard.parties._scoring import score
from tf_labelguard.parties._serve import serve
from tf_labelguard.parties.rows._reading import Files
from tf_labelguard.split._active_party import ActiveParty
from tf_labelguard.split._passive_party import PassiveParty

__all__ = ["ActiveParty", "Files", "PassiveParty", "Tls", "connect", "score", "serve"]
