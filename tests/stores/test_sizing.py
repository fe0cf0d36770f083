"""The script behind the sizing page still runs."""

from benchmarks import sizing


def test_a_record_is_larger_than_its_result(postgres):
    sizes = sizing.records(postgres, 2 * sizing.ROUNDS) | sizing.redis_store(100)
    assert len(sizes) == 6
    assert min(sizes.values()) > sizing.RESULT_BYTES
