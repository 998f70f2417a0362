import jax
import numpy as np

import jaxflux as jf
from benchmarks import options
from benchmarks.workloads import Workload

JOB = Workload("small", jf.Chain(jf.Dense(3, 2)), (3,), 32, 8, 1)


def test_options_that_only_watch_are_timed_on_the_same_training(tmp_path):
    variants = dict(options.variants(JOB, 6, str(tmp_path)))
    plain = variants["no option"]()
    for name in "every=1", "every=100, with TensorBoard", "minimize":
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), variants[name](), plain)
    assert not np.allclose(variants["augment=mixup"]()[0]["weight"], plain[0]["weight"], atol=1e-6)
