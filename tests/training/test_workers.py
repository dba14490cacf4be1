import pytest

from privray.runtime import placement


@pytest.fixture(autouse=True)
def ray_would_be_asked(monkeypatch):
    monkeypatch.setattr(placement, "find_workers", lambda count: placement.Workers(count or 1, 1))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("ray.is_initialized", lambda: False)


def test_only_one_unasked_local_worker_trains_in_this_process(monkeypatch):
    assert placement.choose_workers(None).in_this_process
    assert not placement.choose_workers(1).in_this_process
    with placement.on_ray_train():
        assert not placement.choose_workers(None).in_this_process
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert not placement.choose_workers(None).in_this_process
