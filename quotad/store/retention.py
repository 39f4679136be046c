"""Deleting what is older than the retention setting, a small batch at a time."""

import time

from quotad.store.database import Store

MOST_EVENTS = 2_000_000
SHORTEST_FOR_SPEND = 62 * 86400
_BATCH = 500


def pruned_through(store: Store) -> int:
    return int(store.meta("pruned_through") or 0)


def _prune_events(store: Store, before: float) -> int:
    """Only from the start of the chain, and never its last link."""
    head, through, count = store.head[0], 0, 0
    query = "SELECT seq, at FROM events WHERE seq < ? ORDER BY seq LIMIT ?"
    for seq, at in store.connection.execute(query, (head, _BATCH)).fetchall():
        if at >= before and seq > head - MOST_EVENTS:
            break
        through, count = seq, count + 1
    if count:
        store.execute_later("DELETE FROM events WHERE seq <= ?", through)
        store.set_meta("pruned_through", b"%d" % through)
    return count


def _prune_sessions(store: Store, before: float) -> int:
    """A tripped session stays until someone settles it, as does one with a sandbox or a live credential."""
    query = """
        SELECT id FROM (
            SELECT id FROM sessions WHERE state IN ('open', 'closed') AND saved_at < ?
            UNION ALL SELECT id FROM sessions WHERE id GLOB 'drill-*' AND json_extract(data, '$.is_canary')
        ) AS old
        WHERE NOT EXISTS (SELECT 1 FROM sandboxes WHERE session = old.id AND held)
        AND NOT EXISTS (SELECT 1 FROM credentials WHERE session = old.id AND open) LIMIT ?
    """
    expired = store.connection.execute(query, (before, _BATCH // 10)).fetchall()
    for (session_id,) in expired:
        store.execute_later("DELETE FROM sessions WHERE id = ?", session_id)
        for table in ("sandboxes", "denials", "credentials"):
            store.execute_later(f"DELETE FROM {table} WHERE session = ?", session_id)
    return len(expired)


def prune(store: Store, before: float) -> bool:
    """True if it should be called again."""
    store.execute_later(
        "DELETE FROM purses WHERE shared = 1 AND saved_at < ?", min(before, time.time() - SHORTEST_FOR_SPEND)
    )
    return store.commit() and bool(_prune_events(store, before) + _prune_sessions(store, before)) and store.commit()
