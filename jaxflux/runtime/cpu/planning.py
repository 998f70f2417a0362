"""The rule that chooses a plan on a CPU: from the shapes and the number of cores, never from a timing."""

from ...kernels import ONE_KERNEL
from ..compiler import WORTH_SPLITTING
from ..plan import Plan, Workload
from ..slicing import even_rows

# In multiplications: what it costs the cores to meet, and to add up one weight's gradient there.
_MEETING, _WEIGHT = 2_500_000, 100
# Past this many, the update, which every core repeats, is most of what is left.
_MOST_CORES = 8
_TINY_WEIGHTS = 64
# On a product over this size, threads gain about as much as they can.
_WORTH_THREADS = 2**23
# What a slice of a big batch holds, to stay in cache between the forward and the backward pass: 8 MB for
# threads that work on it together, and 2 MB on each core that has its own.
_CACHE_NUMBERS, _CORE_NUMBERS = 2**21, 2**19


def plan_for_cpu(job: Workload, available: int) -> Plan:
    # A tiny model's step is one kernel, and a large one gains nothing from sharing its calls.
    in_turn = job.members is not None and not _TINY_WEIGHTS < job.weights < 2**16
    # To cut a batch is to copy its input, which doesn't pay if that is most of what a large step reads.
    if 2 * job.inputs_per_row > job.numbers_per_row and job.rows * job.inputs_per_row > _CACHE_NUMBERS:
        job = job._replace(is_separable=False)
    cores = _cores(job, available, in_turn)
    rows = _cache_sized_rows(job, max(1, cores) if job.members is None else 1)
    all_kernels = job.work.largest_product > ONE_KERNEL and (job.members is None or in_turn)
    return Plan(
        tuned=True,
        packed=True,
        cores=cores,
        gradient_rows=rows,
        members_in_turn=in_turn,
        all_kernels=all_kernels,
        # In a step of a few dozen weights, masking the rows would take a tenth of the time.
        fills=job.weights > _TINY_WEIGHTS,
    )


def _cores(job: Workload, available: int, in_turn: bool) -> int:
    work, members = job.work, job.members or 1
    is_small = (
        work.largest_product <= _WORTH_THREADS and max(job.weights, work.largest_array) <= WORTH_SPLITTING
    )
    beats_threads = lambda cores: cores > 1 and (is_small or 2 * cores > available)
    if members > 1:
        # A loop that XLA can compile into one kernel is faster that way.
        is_one_kernel = work.largest_product * (1 if in_turn else members) <= ONE_KERNEL
        return min(available, members) if not is_one_kernel and beats_threads(min(available, members)) else 0
    cores = min(available, _MOST_CORES, job.rows, work.total // (_MEETING + _WEIGHT * job.weights))
    return cores if job.is_separable and job.members is None and beats_threads(cores) else 0


def _cache_sized_rows(job: Workload, cores: int) -> int | None:
    """How many rows of a big batch each of so many cores differentiates at a time; None for all."""
    total = -(-job.rows // cores)
    # An image's pixels make a matrix product long enough, however few the rows.
    fewest = 8 if cores > 1 and job.is_images else 256
    if total <= fewest or not job.is_separable:
        return None
    if cores > 1:
        rows = max(_CORE_NUMBERS, 8 * job.weights) // job.numbers_per_row
    elif total >= 2 * fewest and 8 * job.weights <= _CACHE_NUMBERS:
        # Each slice adds to the whole gradient, which must then fit the cache too.
        rows = _CACHE_NUMBERS // job.numbers_per_row
    else:
        return None
    return even_rows(total, max(fewest, rows)) if rows < total else None
