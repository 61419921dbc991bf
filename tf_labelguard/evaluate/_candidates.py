from collections.abc import Sequence

from tf_labelguard import guards


def parse_guards(names: Sequence[str]) -> list[guards.GuardSpec]:
    return [guards.parse(name) for name in dict.fromkeys(names)]
