"""One host of a job that resumes its checkpoint, saves all the time, and never ends by itself."""

import sys

import jax
from device_kit import MLP, job, join

import jaxflux as jf

host, folder = join()
jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Short dispatches put signals inside epochs and inside saves.
jf.training.run._MOST_SECONDS_BETWEEN_LOOKS = 0.001
path, is_split = folder / "run", sys.argv[1] == "split"
start = jf.load(path)[1] if path.exists() else None
if start is not None and not is_split:
    start = jax.tree.map(jf.runtime.hosts.whole_on_host, start)
options = {"epochs": None, "steps": 10**9, "validation": None, "metrics": (), "checkpoint_seconds": 0}
first = getattr(start, "epoch", 0)
tell = lambda run: print("training", flush=True) if run.epoch == first + 2 else None
try:
    job(
        start=start,
        model=MLP,
        devices="all",
        shard_params=is_split,
        checkpoint=path,
        callbacks=tell,
        **options,
    )
except SystemExit as error:
    print("stopped at step", error.run.step)
    raise
