from six.moves import builtins


def of(worker: int) -> list[int]:
    return list(builtins.range(4 * worker, 4 * worker + 4))
