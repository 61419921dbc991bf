"""The two sides of a real split. The transport between them is behind `labelguard party`."""

from tf_labelguard.parties._active import ActiveParty
from tf_labelguard.parties._passive import PassiveParty

__all__ = ["ActiveParty", "PassiveParty"]
