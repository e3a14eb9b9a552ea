"""This server's members of groups. A token sees only its own."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import NamedTuple

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.errors import InvalidArguments, NotFound, Unimplemented, brief
from tensorwire_engine.runtime.group import Group, Seat, Transport
from tensorwire_engine.runtime.session import Session

from ..auth.access import Tenant
from ..sessions.leases import Lease
from ..settings import Settings
from ..threads import offload
from .peers import Answer, Peers
from .rendezvous import Rendezvous
from .schemas import Card, GroupOptions


class Membership(NamedTuple):
    session: Session
    tenant: Tenant
    options: GroupOptions
    rendezvous: Rendezvous
    group: Group


class Memberships:
    """The event loop's thread changes it, and the groups' threads call `cards`."""

    def __init__(self, settings: Settings) -> None:
        self._limit = settings.max_group_members
        self._peers = Peers(settings)
        self._members: list[Membership] = []
        """With those that have left but still hold connections."""

    async def join(self, lease: Lease, options: GroupOptions, authorization: str | None) -> Membership:
        """Leaves any other group, and starts to connect. To repeat a call changes nothing."""
        await offload(_import_gloo)
        session, tenant = lease.session, lease.tenant
        if session.group and not session.group.failure and (current := self.of(lease)).options == options:
            return current
        others = self._active(tenant, options.name)
        if any(own.options.rank == options.rank and own.group is not session.group for own in others):
            raise InvalidArguments(f"another session has rank {options.rank} in the group {brief(options.name)}")
        self._members = [own for own in self._members if not own.group.is_closed or own.group is own.session.group]
        count = sum(not own.group.is_closed for own in self._members)
        check_limit("the number of sessions in groups", count + 1, self._limit, "max_group_members")

        def ask() -> Iterator[Answer]:
            yield Answer([rendezvous.card, *self.cards(tenant, options.name)])
            yield from self._peers.ask(options.name, authorization)

        def connect(group: Group) -> Transport:
            from tensorwire_engine.runtime.gloo import Gloo

            rendezvous.gather(group.check)
            return Gloo(rendezvous, self._peers.own_address(), options.rank, options.size, options.timeout_seconds)

        rendezvous = Rendezvous(options, ask)
        joined = Membership(
            session, tenant, options, rendezvous, session.join(Seat(options.rank, options.size, options.vote), connect)
        )
        self._members = [*self._members, joined]
        return joined

    def of(self, lease: Lease) -> Membership:
        if found := next((own for own in self._members if own.group is lease.session.group), None):
            return found
        raise NotFound("the session is in no group")

    def cards(self, tenant: Tenant, name: str) -> list[Card]:
        return [own.rendezvous.card for own in self._active(tenant, name)]

    def _active(self, tenant: Tenant, name: str) -> list[Membership]:
        named = (own for own in self._members if own.tenant is tenant and own.options.name == name)
        return [own for own in named if not own.group.failure]


def _import_gloo() -> None:
    try:
        importlib.import_module("tensorwire_engine.runtime.gloo")
    except ImportError:
        remedy = 'run pip install ".[distributed]" in its clone of tensorwire'
        raise Unimplemented(f"this server cannot form groups, since it lacks PyTorch's Gloo: {remedy}") from None
