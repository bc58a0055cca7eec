"""Dumps statements about the models, and prints what they give in this process."""

import pathlib

import safepickle

# isort: split
from models import Admin, Tag, User, orm, run, sa

other, table, select = orm.aliased(User, name="other"), User.__table__, sa.select
outside = sa.Table("tags", sa.MetaData(), sa.Column("id", sa.Integer))
statements = [
    select(User).where(User.id > 1),
    select(User).where(table.c.id > 1),
    select(User.name, User.twice).where(User.id.in_([1, 3])),
    select(Admin.name),
    select(User).join(User.tags).where(Tag.id == 7),
    select(User).where(User.tags.any()).options(orm.selectinload(User.tags)),
    select(User, other).where(User.id == other.id + 1),
    select(select(User.id).where(User.id < 3).subquery()),
    select(User.id, outside.c.id).where(User.id < outside.c.id),
    sa.update(User).where(User.id == 1).values(name="z"),
    sa.delete(User).where(User.id == 3),
]
pathlib.Path("work").write_bytes(safepickle.dumps((statements, User.id != 2)))
run(statements, User.id != 2)
