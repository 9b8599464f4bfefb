from tuiwatch.collect.jobs.busy_gpus import BusyGpus
from tuiwatch.model.gpu import Gpu


def test_a_job_is_as_busy_as_its_busiest_gpu_has_lately_been():
    busy = BusyGpus()
    for percent in [0] * 20 + [100, 20] * 5:
        busy.add([Gpu(0, utilization_percent=30), Gpu(1, utilization_percent=percent), Gpu(2)])
    assert [busy.percent(indices) for indices in ([0], [0, 1, 2], [2], [])] == [30, 60, None, None]
