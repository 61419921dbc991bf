"""The sides of a real split: over the network with `serve` and `connect`, or in your own transport."""

from tf_labelguard._base._tls import Tls
from tf_labelguard.parties._api import connect, score, serve
from tf_labelguard.parties.rows._reading import Files
from tf_labelguard.split import ActiveParty, PassiveParty

__all__ = ["ActiveParty", "Files", "PassiveParty", "Tls", "connect", "score", "serve"]
