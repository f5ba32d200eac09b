from tensorgen_workers import scheduler
from tensorgen_workers.inline import InlineEngine
from tensorgen_workers.scheduler import ClientQueue, FairScheduler


class Costing:
    """Each task moves a simulated clock on by its payload."""

    now = 0.0

    def run(self, seconds, context):
        Costing.now += seconds
        context.report("seconds", seconds)
        return seconds

    def confirm(self):
        return True

    def close(self):
        pass


def test_clients_get_equal_time_whatever_they_queue_and_idling_earns_nothing(monkeypatch):
    monkeypatch.setattr(scheduler, "time", type("Clock", (), {"perf_counter": lambda: Costing.now}))
    shared = FairScheduler(InlineEngine())
    job = shared.add(Costing())
    heavy, light, late = queues = [ClientQueue(shared, job) for _ in range(3)]

    def shares(seconds):
        end = Costing.now + seconds
        while Costing.now < end:
            heavy.step()
        return [queue.drain_reports().get("seconds", 0) for queue in queues]

    for _ in range(1000):
        heavy.submit(10)
        light.submit(1)
    first, second, third = shares(400)
    assert abs(first - second) <= 10
    assert third == 0
    for _ in range(1000):
        late.submit(2)
    assert all(abs(share - 200) <= 20 for share in shares(600))


def test_a_task_waits_for_another_clients_and_another_jobs():
    shared = FairScheduler(InlineEngine())
    one, other = (ClientQueue(shared, shared.add(Costing())) for _ in range(2))
    ended = []
    earlier = one.submit(1, on_done=ended.append)
    dropped, later = (other.submit(n, after=[earlier], on_done=ended.append) for n in (2, 3))
    other.cancel([dropped])
    other.wait(later)
    assert [task.result for task in ended] == [1, None, 3]
    assert (one.drain_reports(), other.drain_reports()) == ({"seconds": 1}, {"seconds": 3})


def test_only_short_tasks_are_queued_and_a_cancelled_one_is_recalled():
    engine = InlineEngine()
    engine.size = 2
    shared = FairScheduler(engine)
    queue = ClientQueue(shared, shared.add(Costing()))
    tasks = [queue.submit(0) for _ in range(20)]
    shared.dispatch()
    assert len(engine._ready) == 2
    queue.wait(tasks[3])
    shared.dispatch()
    assert len(engine._ready) == 6
    queue.cancel(tasks[:-1])
    queue.wait(tasks[-1])
    assert [task.result for task in tasks] == [0] * 4 + [None] * 15 + [0]
