"""A manager's right to give orders."""

from attrs import frozen


@frozen
class Term:
    """One period of leadership over one store.

    Workers refuse orders from a term older than the newest that they have seen from the same store.
    """

    store_id: str
    number: int
