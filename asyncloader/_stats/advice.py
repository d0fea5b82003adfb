"""The verdict: which stage holds the others up, and the setting to change."""

from collections.abc import Sequence

from asyncloader._engine.counters import Counters
from asyncloader._engine.job import StageName
from asyncloader._engine.plan import Segment
from asyncloader._steps.builder import StepBuilder
from asyncloader._steps.ray_executor import RayExecutor
from asyncloader._util.cores import own_cores
from asyncloader.datasets._streams.base import partitioned

PATIENCE = 0.1  # a consumer that waits for less than this share of its time is the bottleneck
HALF_EMPTY = 0.5  # the occupancy below which a segment is not what limits the rate
_MOST = 0.8  # of the time or of the cores, which counts as all
_BRIEF = 200e-6  # seconds of work on a batch that cost about as much as handing it on
_COMPUTING = 0.3  # the cores that a segment must use for its work to count as computation
_ONE_CORE = 1.3  # cores that a process can seem to use while the GIL lets one thread run


def verdict(
    counters: Counters, segments: Sequence[Segment], builder: StepBuilder, prefetch: int
) -> tuple[str, str]:
    """The bottleneck and the advice. `segments` and `prefetch` are as now tuned."""
    if not counters.consumer_waited:
        return "consumer", "no batch has been asked for yet"
    waited, seconds = consumer_seconds(counters)
    segment = max(segments, key=lambda segment: sum(counters.utilization(segment).occupied))
    occupied = sum(counters.utilization(segment).occupied)
    # Work on the loop also runs while the consumer awaits, and then looks like the consumer's.
    hogs = segment.runs_on == "loop" and counters.on_callers_loop and occupied > _MOST * seconds
    if waited <= PATIENCE * seconds and not hogs:
        return "consumer", "the loader keeps up, so no setting will help"
    stage = _busiest(counters, segment)
    if occupied * segment.width < _BRIEF * counters.batches:
        return stage, "each batch is so little work that handing it on dominates: raise batch_size"
    if advice := _for_the_work(stage, segment, builder):
        return stage, advice
    return stage, _for_the_workers(counters, segment, builder, prefetch)


def consumer_seconds(counters: Counters) -> tuple[float, float]:
    """How long the consumer has waited, and its time in all. Starting up is left out."""
    waited = counters.consumer_waited - counters.first_wait * (counters.batches > 1)
    return waited, counters.consumer_busy + waited


def _busiest(counters: Counters, segment: Segment) -> StageName:
    seconds: dict[StageName, float] = {}
    for step, occupied in zip(segment.steps, counters.utilization(segment).occupied, strict=True):
        seconds[step.stage] = seconds.get(step.stage, 0.0) + occupied
    if segment.runs_on == "remote":  # its one step waits for both
        seconds = {stage: counters.stages[stage].busy for stage in ("fetch", "collate")}
    return max(seconds, key=seconds.__getitem__)


def _for_the_work(stage: StageName, segment: Segment, builder: StepBuilder) -> str | None:
    """Advice where more workers are no cure."""
    options, blocks = builder.options, builder.readers.blocks
    if stage == "sampler":
        return "drawing indices is slowest: draw them in bulk, as al.samplers do"
    if segment.runs_on == "copy" and not builder.placement.gpus:
        return "the copy to JAX's devices is slowest: raise batch_size, or send fewer bytes"
    if segment.runs_on == "copy":
        return (
            "the copy to the GPU is slowest: send fewer bytes, by a smaller dtype, or by keeping "
            "images uint8 and ending batch_transform with Normalize"
        )
    if stage == "transfer":
        return "making the backend's arrays is slowest: raise batch_size, or use fewer fields"
    if segment.first == 0 and stage == "fetch" and partitioned(builder.source.dataset):
        return (
            "the stream is slowest: if it has map or filter functions, raise num_workers, and pass "
            'executor="process" if they hold the GIL'
        )
    if segment.first == 0 and builder.source.readers is None and stage == "fetch":
        return "a stream has one reader: move its slow work to transform=, and raise num_workers"
    rereads = blocks.rereads(options.batch_size or 1) if blocks and options.shuffle is True else 1
    if stage == "fetch" and rereads >= 2:
        return f'each block is decoded about {rereads:,.0f} times an epoch: pass shuffle="blocks"'
    if any(step.awaits_memory for step in segment.steps):
        return "a Limited memory resource is filled by one thread: leave out memory="
    if segment.runs_on == "loop" and options.num_workers == 0:
        return "it runs on the loop: leave out num_workers=0"
    if segment.runs_on in ("loop", "inline"):
        return "it runs as each small batch is taken: raise batch_size"
    if builder.only_gathers and builder.readers.in_memory and segment.width == 1:
        return "it only copies rows in RAM: store them in a smaller dtype, or raise num_workers"
    return None


def _for_the_workers(
    counters: Counters, segment: Segment, builder: StepBuilder, prefetch: int
) -> str:
    utilization, width = counters.utilization(segment), segment.width
    occupied = sum(utilization.occupied)
    seconds = counters.consumer_busy + counters.consumer_waited
    blocked = counters.on_callers_loop and counters.consumer_busy > PATIENCE * seconds
    if segment.runs_on == "async" and blocked:
        return (
            "async code stands still while your step blocks the loop: pass background=True. If "
            f"the step awaits, raise concurrency (now {width})"
        )
    if occupied < HALF_EMPTY * (seconds - counters.first_wait):
        return f"its workers idle for want of batches to work on: raise prefetch (now {prefetch})"
    if segment.runs_on == "remote":
        return _for_other_processes(builder)
    wall, cpu = counters.clock()
    if segment.runs_on == "async":
        if cpu > _MOST * wall:
            return "the event loop is busy all the time: move computation to a plain transform="
        return f"it waits: raise concurrency (now {width})"
    computing = (
        utilization.cpu / utilization.sampled * occupied / seconds if utilization.sampled else 0.0
    )
    return _for_threads(width, computing, cpu / wall, builder)


def _for_threads(width: int, own: float, in_all: float, builder: StepBuilder) -> str:
    """`own` and `in_all` are the cores used by these threads and by the whole process."""
    cores = own_cores()
    processes = f'pass executor="process", num_workers={cores}'
    if own >= _COMPUTING and in_all >= _MOST * cores:
        return _no_core_left(cores)
    if own >= _COMPUTING and width == 1:
        return f"it computes on one thread: {processes}"
    if _COMPUTING <= own <= _ONE_CORE and in_all <= _ONE_CORE:
        return f"its {width} threads use one core between them, as under the GIL: {processes}"
    if width == 1 and builder.options.num_workers is None:
        return "it waits, on one thread: raise num_workers (now 1), if your code is thread-safe"
    return f"raise num_workers (now {width})"


def _for_other_processes(builder: StepBuilder) -> str:
    count, cores = builder.options.num_workers or 1, own_cores()
    if isinstance(builder.executor, RayExecutor):
        return f"raise the executor's num_actors (now {count})"
    if count < cores:
        return f"raise num_workers (now {count})"
    return f"if the workers wait, raise num_workers (now {count}). If not, {_no_core_left(cores)}"


def _no_core_left(cores: int) -> str:
    return f"no core of {cores} is idle: do less for each sample, or pass executor=al.RayExecutor()"
