"""The guards, and the registry of their names. The classes are at the top level, such as `lg.SumKLNoise`."""

from tf_labelguard.guards._registry import GuardSpec, load_file, make, names, parse, register

__all__ = ["GuardSpec", "load_file", "make", "names", "parse", "register"]
