"""Takes a model apart at the cut, and trains it so that the partner's half gets only the guard's output."""

# First, because Keras's import loads the layers, and the modules below need them whole.
import keras  # noqa: F401

from tf_labelguard.split._model import SplitModel
from tf_labelguard.split._parties import ActiveParty, PassiveParty
from tf_labelguard.split._protect import protect

__all__ = ["ActiveParty", "PassiveParty", "SplitModel", "protect"]
