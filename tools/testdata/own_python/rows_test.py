import rows

from distribute.testing import workers


def test_each_worker_has_its_own():
    assert rows.of(workers.worker_id())[0] == 4 * workers.worker_id()
