"""The same transfer as ORM code, which Onceward and the hand-written inbox both run."""

from sqlalchemy import BigInteger
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from benchmarks.contenders.business import Transfer


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int] = mapped_column(BigInteger)


class Decline(Base):
    __tablename__ = "declines"
    id: Mapped[str] = mapped_column(primary_key=True)


def post(transfer: Transfer, session: Session) -> None:
    source = session.get_one(Account, transfer.source)
    target = session.get_one(Account, transfer.target)
    if source.cents < transfer.cents:
        session.add(Decline(id=transfer.id))
    else:
        source.cents -= transfer.cents
        target.cents += transfer.cents
