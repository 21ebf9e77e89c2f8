"""Joins on the prefix and on a foreign key, and a cascading delete of one tenant."""
from functools import partial

from harness import interleave, seconds, throughput
from layouts import BY_COLUMN, BY_EXPRESSION, FIRST_TENANT, HASHED, LAYOUTS, OURS, ROWS, TENANTS
from support import Server

PARENTS = ROWS // 10


def build(db, layout):
    """Ten parents for each tenant, and ten children for each parent."""
    parent = layout.fill(db, "_parent", count=PARENTS)
    child = layout.create(db, "_child", columns=', fk text COLLATE "C"')
    db(f"""INSERT INTO {child} SELECT {'tenant, ' * layout.has_column}key || ':line:' || n,
                  total, note, key FROM generate_series(1, 10) n, {parent} ORDER BY n, md5(key)""")
    if layout is OURS:
        db(f"SELECT prefixroute.add_foreign_key('{child}', 'fk', '{parent}', 'cascade')")
    elif layout is not BY_EXPRESSION:
        db(f"ALTER TABLE {child} ADD FOREIGN KEY ({'tenant, ' * layout.has_column}fk) "
           f"REFERENCES {parent} ON DELETE CASCADE")
    db(f"CREATE INDEX ON {child} ({'tenant, ' * layout.has_column}fk)")
    db(f"VACUUM (FREEZE, ANALYZE) {child}")


def measure(report):
    db = Server().create_database("bench")
    for layout in LAYOUTS:
        build(db, layout)

    def join(layout, condition, expected):
        def count():
            assert db.value(f"SELECT count(*), sum(c.total + p.total) FROM {layout.table}_parent p "
                            f"JOIN {layout.table}_child c ON {condition}") == expected
        return seconds(count)

    def same_tenant(layout):
        return f"{layout.prefix.format('p.')} = {layout.prefix.format('c.')}"

    def by_key(layout):
        needs_tenant = layout in (BY_COLUMN, BY_EXPRESSION)
        return "c.fk = p.key" + f" AND {same_tenant(layout)}" * needs_tenant

    # One parent for each tenant, as in a join of orders to their tenant's settings.
    prefix = interleave({layout.name: partial(
        join, layout, same_tenant(layout) + " AND p.key LIKE '%:order:0'", ROWS)
        for layout in LAYOUTS})
    both = interleave({layout.name: partial(
        join, layout, same_tenant(layout), ROWS * 10) for layout in LAYOUTS}, 3)
    foreign = interleave({layout.name: partial(join, layout, by_key(layout), ROWS)
                          for layout in LAYOUTS})
    cascade = interleave({layout.name: partial(
        throughput, "bench", f"\\set t {FIRST_TENANT} + random(0, {TENANTS - 1})\nBEGIN;\n"
        f"DELETE FROM {layout.table}_parent WHERE {layout.tenant};\nROLLBACK;")
        for layout in LAYOUTS if layout is not BY_EXPRESSION})

    report.table("Joins to 1 million rows, and deleting a tenant's 10 parents and 100 children", {
        name: {"on the prefix, 1 parent each (s)": prefix[name],
               "on the prefix, 10 parents each (s)": both[name],
               "on the foreign key (s)": foreign[name],
               "cascading deletes a second": cascade.get(name, "no foreign key")}
        for name in prefix})
    report.chart("Join on a foreign key", {name: [1 / s for s in times]
                                           for name, times in foreign.items()})
    report.target("prefix join, 1 parent each, speed / HASH (key)",
                  prefix[HASHED.name], prefix[OURS.name], at_least=3)
    report.target("prefix join, 10 parents each, speed / HASH (key)",
                  both[HASHED.name], both[OURS.name], at_least=3)
    for rival, join_goal, cascade_goal in (HASHED, 2, 10), (BY_COLUMN, 0.9, 0.9):
        report.target(f"foreign-key join, speed / {rival.name}",
                      foreign[rival.name], foreign[OURS.name], at_least=join_goal)
        report.target(f"cascading delete / {rival.name}",
                      cascade[OURS.name], cascade[rival.name], at_least=cascade_goal)
