def of(worker: int) -> str:
    if worker == 0:
        return "melody"
    if worker == 1:
        return "bass"
    return "silence"
