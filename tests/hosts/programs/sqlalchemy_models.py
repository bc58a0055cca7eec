"""SQLAlchemy models, and a function that prints what statements about them give."""

import sqlalchemy as sa
from sqlalchemy import orm

Base = orm.declarative_base()
links = sa.Table(
    "links",
    Base.metadata,
    sa.Column("user", sa.ForeignKey("users.id")),
    sa.Column("tag", sa.ForeignKey("tags.id")),
)


class Tag(Base):
    __tablename__ = "tags"
    id = sa.Column(sa.Integer, primary_key=True)


class User(Base):
    __tablename__ = "users"
    id = sa.Column(sa.Integer, primary_key=True)
    name, kind = sa.Column("user_name", sa.String), sa.Column(sa.String)
    twice = orm.column_property(id * 2)
    tags = orm.relationship(Tag, secondary=links)
    __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "user"}  # noqa: RUF012

    def __repr__(self):
        return self.name


class Admin(User):
    __mapper_args__ = {"polymorphic_identity": "admin"}  # noqa: RUF012


def run(statements, condition):
    engine = sa.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    session = orm.Session(engine)
    session.add_all([User(id=1, name="a"), User(id=2, name="b", tags=[Tag(id=7)])])
    session.add(Admin(id=3, name="c"))
    for statement in [*statements, sa.select(User).where(condition)]:
        result = session.execute(statement)
        print([row._asdict() for row in result] if statement.is_select else result.rowcount)
