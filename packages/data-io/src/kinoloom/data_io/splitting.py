import hashlib


def split_episodes(count: int, held_out: float, seed: int = 0) -> tuple[list[int], list[int]]:
    """Part the episodes 0 to `count` - 1 into (training, held out), each in rising order.

    `held_out` is a share. Each side gets at least one episode, unless the share is 0 or there is only
    one. Episodes are ranked by a hash of their number, so appending more moves few of them across.
    """
    if not 0 <= held_out < 1:
        raise ValueError(f"held_out must be at least 0 and below 1, not {held_out}")
    kept = min(max(round(count * held_out), 1), count - 1) if held_out and count else 0
    ranked = sorted(
        range(count), key=lambda i: hashlib.blake2b(f"{seed}:{i}".encode(), digest_size=8).digest()
    )
    return sorted(ranked[kept:]), sorted(ranked[:kept])
