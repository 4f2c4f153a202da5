from greeting import parts

from distribute.testing import workers


def test_there_are_two():
    assert workers.num_workers() == 2
    assert parts.of(workers.worker_id()) != "silence"
