"""Who the partners are, and which tensors of the cut each one sends."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.wire._cut import Cut, CutTensor
from tf_labelguard.parties.wire._protocol import Disagreement, Message, Refusal, Stranger
from tf_labelguard.tabular._table import listing

Peers = str | Sequence[str] | Mapping[str, Sequence[str]]
_LONGEST_NAME = 256


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


class Seat(NamedTuple):
    """A partner's tensors, as places in the whole cut and in the order that it sends them; and its groups."""

    tensors: list[int]
    groups: list[str]

    @property
    def place(self) -> int:
        return min(self.tensors)

    def own(self, name: str) -> str:
        """This partner's name for a file or a group that others may have too."""
        return f"{name}.{self.place}" if self.place else name


class Seating:
    """A partner goes by its certificate's name, or without TLS by what it calls itself. An only one is "".

    Attributes:
        strangers: The names in the last certificate that was turned away.
    """

    def __init__(self, cut: Cut, partners: int, peers: Peers | None) -> None:
        if partners > len(cut):
            raise InputError(
                f"`partners` is {partners}, but the cut has {len(cut)} tensors. Give each partner "
                "at least one in `cut`."
            )
        self.cut, self.partners, self.strangers = cut, partners, list[str]()
        self._peers = None if peers is None else self._places_by_peer(peers)

    def _places_by_peer(self, peers: Peers) -> dict[str, list[int]]:
        names, places = as_names(peers), range(len(self.cut))
        if len({name.casefold() for name in names}) != self.partners or len(names) != self.partners:
            raise InputError(
                f"Give one `peer` for each of the {self.partners} `partners`, each with its own name."
            )
        if isinstance(peers, Mapping):
            tensors = [x.name.removesuffix("_mask") if x.is_mask else x.name for x in self.cut]
            found = {name: [at for at in places if tensors[at] in as_names(peers[name])] for name in names}
        elif self.partners == 1:
            found = {names[0]: list(places)}
        else:
            found = {name: [place] for place, name in enumerate(names)}
        if not all(found.values()) or sorted(itertools.chain(*found.values())) != list(places):
            raise InputError(
                f"Each tensor of the cut ({listing([each.name for each in self.cut])}) must belong "
                "to one `peer`. Name each peer's tensors."
            )
        return found

    def identify(self, names: list[str], request: Message) -> str:
        """The partner who sent `request`, from a certificate with these names."""
        if self._peers is None:
            return request.partner[:_LONGEST_NAME] if self.partners > 1 else ""
        found = [peer for peer in self._peers if peer.casefold() in map(str.casefold, names)]
        if len(found) != 1:
            self.strangers = names
            raise Stranger("This certificate is not that of one `peer` of the active party.")
        return found[0] if self.partners > 1 else ""

    def seat(self, partner: str, greeting: Message, seats: Mapping[str, Seat]) -> Seat:
        """Finds a greeting's tensors in the cut. `seats` are taken already, and a partner keeps its own."""
        if partner not in seats and len(seats) == self.partners:
            raise Refusal("The active party has all its `partners`, and this is none of them. Check `out`.")
        taken = {place for other, seat in seats.items() if other != partner for place in seat.tensors}
        free = [place for place in range(len(self.cut)) if place not in taken]
        is_fixed = self.partners == 1 or self._peers is not None or partner in seats
        if self._peers is not None and self.partners > 1:
            free = self._peers[partner]
        elif partner in seats:
            free = sorted(seats[partner].tensors)
        offered = Cut(CutTensor(each.name, tuple(each.shape), each.dtype) for each in greeting.cut)
        places: list[int] = []
        for tensor in offered:
            fitting = [place for place in free if place not in places and self.cut[place].fits(tensor)]
            namesakes = [place for place in fitting if self.cut[place].name == tensor.name]
            if len(fitting) > 1 and not namesakes and not is_fixed:
                raise Disagreement(
                    "Several tensors of the cut have this shape. Name this partner's in `cut`."
                )
            places += (namesakes or fitting)[:1]
        if not places or len(places) != len(offered) or (is_fixed and len(places) != len(free)):
            raise Disagreement(
                f"The parties' cuts differ: {self.cut.part(free)} at the active party, and "
                f"{ascii(str(offered))[1:-1]:.300} at the passive one. Nothing was trained. Give both the "
                "same `model`, and the partner its own `cut`."
            )
        return Seat(places, list(greeting.groups))

    def require_whole_cut(self, seats: Mapping[str, Seat]) -> None:
        sent = {place for seat in seats.values() for place in seat.tensors}
        if left := [place for place in range(len(self.cut)) if place not in sent]:
            raise Disagreement(f"No partner sends {self.cut.part(left)}. Give it to one of them in `cut`.")
