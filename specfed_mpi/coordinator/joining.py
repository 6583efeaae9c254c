"""Fits the sites into a deployment. A site loads and sizes itself, and only says what it offers."""

from dataclasses import replace
from typing import TYPE_CHECKING

from specfed_mpi.coordinator.reply_checks import ReplyChecks, ReplyFormat
from specfed_mpi.errors import Malformed
from specfed_mpi.models.card import Card
from specfed_mpi.transport.set_up import RaceConfig, ReaderConfig
from specfed_mpi.transport.sites.cards import card_from
from specfed_mpi.transport.sites.frames import PublicCard, Start

if TYPE_CHECKING:
    from specfed_mpi.coordinator.roster import Roster
    from specfed_mpi.engine.units import Unit


def with_sites(roster: Roster, of_ranks: dict[int, Card]) -> dict[int, Card]:
    """Waits for the sites to join, and gives every worker's card.

    A site that has stayed away gets a copy of another worker's, which changes no vocabulary.
    """
    roster.await_offers()
    distinct, cards = dict[PublicCard, Card](), dict(of_ranks)
    for worker, offer in list(roster.offers.items()):
        site, public = roster.sites[worker], offer.model.card
        try:
            distinct[public] = card = distinct.get(public) or card_from(public, site.label)
        except Malformed as error:
            del roster.offers[worker]
            roster.lose(site, error)
        else:
            has_documents = offer.model.documents is not None
            cards[worker] = replace(card, name=site.label, has_documents=has_documents)
    for worker in roster.sites.keys() - cards.keys():
        cards[worker] = replace(cards[min(cards)], name=roster.sites[worker].label)
    return cards


def start_sites(roster: Roster, unit: Unit, sizes: ReaderConfig, race: RaceConfig) -> None:
    ids, are_bytes = set(unit.ids.tolist()), unit.name == "byte"
    symbols = ReplyFormat(unit.wire, ids, unit.symbols.members, are_bytes, race.cap)
    for worker, offer in roster.offers.items():
        start = Start(unit.reader_config(worker, sizes), race.reach, race.cap)
        roster.sites[worker].start(start, ReplyChecks(symbols, offer.model.card.context))
